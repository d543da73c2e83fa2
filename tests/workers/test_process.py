import os

from tuner.workers.process import Worker


def read(path):
    return path.read_text()


def test_the_caller_works_while_the_worker_does(tmp_path):
    """Neither end of a named pipe opens without the other."""
    pipe, worker = tmp_path / "pipe", Worker()
    os.mkfifo(pipe)
    try:
        answer = worker.call(read, pipe, timeout=60, meanwhile=lambda: not pipe.write_text("both"))
        assert worker.call(abs, -1, meanwhile=lambda: True) == 1  # endless work delays no answer
    finally:
        worker.stop()
    assert answer == "both"
