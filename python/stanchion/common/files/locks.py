"""One writer at a time for each output."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import EACCES, EPERM, EROFS
from pathlib import Path


@contextmanager
def write_lock(path: Path) -> Iterator[None]:
    """Refuses a second run that would write the same file or folder.

    The lock is a hidden file beside it, which goes when the run ends.
    """
    place = path.resolve()
    lock = place.with_name(f".{place.name}.lock") if place.name else place / ".lock"
    with ExitStack() as stack:
        try:
            _take(lock, stack)
        except BlockingIOError:
            raise ValueError(f"{path} is being written by another run") from None
        except OSError as error:
            if error.errno not in (EACCES, EPERM, EROFS) or not place.exists():
                raise OSError(error.errno, error.strerror, str(path)) from None
            # Nothing can be made beside it, as with a mounted folder. So it cannot be replaced.
            stack.callback(os.close, own := os.open(place, os.O_RDONLY))
            try:
                fcntl.flock(own, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"{path} is being written by another run") from None
        yield


def _take(lock: Path, stack: ExitStack) -> None:
    while True:
        for folder in reversed([folder for folder in lock.parents if not folder.exists()]):
            folder.mkdir(exist_ok=True)
            stack.callback(_remove_if_empty, folder)
        file = stack.enter_context(lock.open("ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The run before may have removed this very file, and a third have locked a new one.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                stack.callback(lock.unlink, missing_ok=True)
                return


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
