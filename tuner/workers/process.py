"""A restartable child process that runs functions on request.

It is a fresh interpreter rather than a `multiprocessing` child, which would run the user's script
again, and it dies with its parent, even under `kill -9`.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, TypeVar

from tuner.workers.contention import Waits

R = TypeVar("R")

_PR_SET_PDEATHSIG = 1
YOUNG_OBJECTS = 50_000  # at Python's 700, a fifth of importing torch or TVM goes on collecting
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:];"
    f"from {__name__} import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class WorkerCrashError(RuntimeError):
    """The process died during a call."""


class WorkerTimeoutError(RuntimeError):
    """A call outlasted its limit, and the process was killed."""


class Worker:
    """Starts at the first call, and again at the first call after it has stopped.

    Linux ties the child's life to the thread that started it, which must therefore outlive it.
    """

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection
        self._output: IO[bytes]

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def call(
        self,
        function: Callable[..., R],
        *args: Any,
        timeout: float | None = None,
        meanwhile: Callable[[], bool] | None = None,
    ) -> R:
        """Run a module-level function there. Its errors are raised here.

        `meanwhile` is called here again and again, until there is an answer or it returns False.
        """
        if not self.running:
            self._start()
        try:
            self._pipe.send((function, args))
            while meanwhile and meanwhile() and not self._pipe.poll():
                pass
            if not self._answers(timeout):
                raise WorkerTimeoutError(f"no result within {timeout:.3g} s")
            failed, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise WorkerCrashError(self._obituary()) from None
        except BaseException:
            self.stop()  # or the next call would read this one's answer
            raise
        if failed:
            raise value
        result: R = value
        return result

    def signal(self, number: int) -> None:
        """Signal the process and any compiler that it has started. Safe from any thread."""
        process = self._process
        if process is not None and process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def stop(self) -> None:
        self.signal(signal.SIGKILL)
        process, self._process = self._process, None
        if process is not None:
            process.wait()
            self._pipe.close()
            self._output.close()

    def _answers(self, timeout: float | None) -> bool:
        """Whether it does in time. What a busy machine takes from it meanwhile does not count."""
        if self._pipe.poll(timeout and timeout / 2):
            return True
        assert timeout and self._process is not None
        left = timeout / 2
        while left > timeout / 8:
            before = Waits.of(self._process.pid)
            if self._pipe.poll(left):
                return True
            left = min(2 * Waits.of(self._process.pid).lost_since(before), 0.9 * left)
        return False

    def _start(self) -> None:
        self.stop()
        self._pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        with theirs:
            paths = [os.path.abspath(path) for path in sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), str(os.getpid()), *paths],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **self._environment},
                process_group=0,  # Ctrl-C reaches only the parent, which then stops its workers
            )

    def _obituary(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        self.stop()
        if code < 0:
            return f"the worker died of {signal.Signals(-code).name}"
        return ": ".join([f"the worker exited with status {code}", *lines[-1:]])


def serve(descriptor: int, parent: int) -> None:
    """The child's main loop."""
    import resource

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the line above
        return
    gc.set_threshold(YOUNG_OBJECTS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    pipe = Connection(descriptor)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args = pickle.loads(request)
            pipe.send((False, function(*args)))
        except Exception as error:
            pipe.send((True, _portable(error)))


def _portable(error: Exception) -> Exception:
    """An error that the parent can unpickle without importing TVM, with its traceback as a note."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    if not isinstance(error, OSError) and not type(error).__module__.startswith("tuner."):
        error = RuntimeError(f"{type(error).__name__}: {lines[0][:400] if lines else ''}")
    error.add_note(traceback.format_exc())
    return error
