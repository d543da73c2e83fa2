"""Built kernels, named by a hash of all that went into them."""

import errno
import fcntl
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

# Follows the shared library, where the dynamic loader ignores it. The loader would crash the
# process on a truncated file, so every file is checked against this first.
_TRAILER = b"\ntir-tuner kernel 1\n"
_SEAL_BYTES = len(_TRAILER) + hashlib.sha256().digest_size
_CODE = b"\ntir-tuner code "  # and the hash of the kernel's code, just before that


def with_code_hash(library: bytes, code: str) -> bytes:
    return library + _CODE + code.encode()


class KernelStore:
    """Keeps a database's kernels: in TUNER_CACHE if that is set, and beside the database."""

    def __init__(self, database: Path, cached: bool = True) -> None:
        self.folders = [database.with_name(f"{database.name}.kernels")]
        if cached and (cache := os.environ.get("TUNER_CACHE")):
            self.folders.insert(0, Path(cache).expanduser().absolute())

    def find(self, name: object) -> Path | None:
        """Return an intact kernel's file. `name` may come from anyone, so it must be a hash."""
        if not isinstance(name, str) or not re.fullmatch(r"[0-9a-f]{32}", name):
            return None
        for folder in self.folders:
            path = folder / f"{name}.so"
            try:
                content = path.read_bytes()
            except OSError:
                continue
            if content[-_SEAL_BYTES:] == _seal(name, content[:-_SEAL_BYTES]):
                return path
            _report_damage(path)
        return None

    def read(self, name: object) -> bytes | None:
        """Return an intact kernel's bytes, as `add` takes them."""
        path = self.find(name)
        return path.read_bytes()[:-_SEAL_BYTES] if path else None

    def code_hash(self, name: object) -> str | None:
        """Return the hash that `with_code_hash` gave an intact kernel."""
        _, marked, code = (self.read(name) or b"")[-64:].partition(_CODE)
        return code.decode() if marked else None

    def add(self, name: str, library: bytes) -> Path:
        """Publish a kernel by renaming it into place, so that no reader sees a part of one."""
        self.check_writable()
        path = self.folders[0] / f"{name}.so"
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(library + _seal(name, library))
            partial.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        finally:
            partial.unlink(missing_ok=True)
        return path

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep every file beside the database from being pruned, by any process."""
        with ExitStack() as stack:
            with suppress(OSError):  # where nothing can be written, nothing is pruned
                self.folders[0].mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                stack.enter_context(_locked(self.folders[-1], fcntl.LOCK_SH))
            yield

    @contextmanager
    def unused(self) -> Iterator[list[Path] | None]:
        """Lock and list the files beside the database, or give None if a process is using them."""
        folder, files = self.folders[-1], []
        with ExitStack() as stack:
            try:
                stack.enter_context(_locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                files = [*folder.glob("*.so"), *folder.glob("*.partial")]
            except FileNotFoundError:
                pass
            except BlockingIOError:
                yield None
                return
            yield files

    def check_writable(self) -> None:
        """Make the folder for new kernels, or raise an `OSError` that gives the fix."""
        folder = self.folders[0]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(errno.EACCES, "Not writable")
        except OSError as error:
            advice = f"{error.strerror} (TUNER_CACHE chooses another folder for kernels)"
            raise OSError(error.errno, advice, str(folder)) from error


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    """Lock a folder. Linux releases the lock however the process ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


@cache
def _report_damage(path: Path) -> None:
    from loguru import logger

    logger.warning("the kernel file {} is damaged, and must be rebuilt", path)


def _seal(name: str, library: bytes) -> bytes:
    return _TRAILER + hashlib.sha256(name.encode() + library).digest()
