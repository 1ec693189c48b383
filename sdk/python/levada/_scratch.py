"""TMPDIR, which is tidied after each call."""

from __future__ import annotations

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

    from ._sweeping import Sweeper

# A file system's clock is coarse: a change within this time may not move a folder's timestamp.
_TICK_NS = 30_000_000
_TICK_OF_WHOLE_SECONDS_NS = 2_000_000_000
# A socket's path has 107 bytes at most, and `multiprocessing` puts its own in a folder below this.
_LONGEST_PATH_BYTES = 52
_CALL_FOLDER = "levada-call-"


class Scratch:
    def __init__(self, folder: str) -> None:
        self._folder = os.path.abspath(folder)
        self._opened = os.open(folder, os.O_PATH)
        if len(os.fsencode(self._folder)) > _LONGEST_PATH_BYTES:
            os.environ["TMPDIR"] = f"/proc/{os.getpid()}/fd/{self._opened}"
        self._spellings = (self._folder, os.environ["TMPDIR"], os.path.realpath(folder))
        self._numbers = iter(range(1, sys.maxsize))
        self._tidy_since_ns = -1
        self._from_loading: set[str] = set()
        self._declared: set[str] = set()
        self._sweeper: Sweeper | None = None
        self._sweeping = _thread.allocate_lock()

    def keep_what_loading_made(self) -> None:
        """A path that a global names and loading has not made is for each call to make anew."""
        self._from_loading = set(self._listing(self._folder))
        folder = os.environ["LEVADA_FOLDER"] + os.sep
        for module in list(sys.modules.values()):
            if type(module) is not type(sys) or not str(vars(module).get("__file__")).startswith(
                folder
            ):
                continue
            for value in list(vars(module).values()):
                if type(value) is str or type(value).__name__ == "PosixPath":
                    rests = (str(value).partition(top + os.sep)[2] for top in self._spellings)
                    self._declared.update(rest.split(os.sep)[0] for rest in rests if rest)

    def write(self, data: memoryview, folder: str | None = None) -> Path:
        from pathlib import Path

        path = Path(folder or self._spellings[1], f"argument-{next(self._numbers)}")
        with open(path, "wb") as file:
            file.write(data)
        return path

    def make_call_folder(self) -> str:
        folder = os.path.join(self._spellings[1], f"{_CALL_FOLDER}{next(self._numbers)}")
        os.mkdir(folder)
        return folder

    def tidy_call_folder(self, folder: str) -> None:
        self._sweep(os.path.basename(folder), self._listing(folder))
        try:
            os.rmdir(folder)
        except OSError:  # Something in it is kept.
            return

    def tidy(self) -> None:
        # Several times cheaper than listing it. To remove or rename the folder changes this too.
        if os.fstat(self._opened).st_ctime_ns != self._tidy_since_ns:
            self._look_through()

    def _look_through(self) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        if not os.access(self._folder, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(self._folder, 0o700)
        # `TMPDIR` may name this descriptor, so it keeps its number.
        opened = os.open(self._folder, os.O_PATH)
        os.dup2(opened, self._opened, inheritable=False)
        os.close(opened)
        changed_ns = os.fstat(self._opened).st_ctime_ns
        tick_ns = _TICK_NS if changed_ns % 1_000_000_000 else _TICK_OF_WHOLE_SECONDS_NS
        is_settled = time.time_ns() - changed_ns > tick_ns
        names = set(self._listing(self._folder)) - self._from_loading
        if (
            self._sweep("", [name for name in names if not name.startswith(_CALL_FOLDER)])
            and is_settled
        ):
            self._tidy_since_ns = changed_ns

    def _sweep(self, folder: str, names: list[str]) -> bool:
        # Searches at once would each go through the others' lists, and soon fill the memory.
        with self._sweeping:
            if self._sweeper is None:
                if not names:
                    return True
                from ._sweeping import Sweeper

                self._sweeper = Sweeper(self._declared)
            return self._sweeper.sweep(folder, names, self._spellings)

    @staticmethod
    def _listing(folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except OSError:
            return []
