"""TMPDIR, which is emptied after each call."""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

# A file system's clock is coarse: a change within this time may not move a folder's timestamp.
_TICK_NS = 30_000_000
_TICK_OF_WHOLE_SECONDS_NS = 2_000_000_000


class Scratch:
    def __init__(self, folder: str) -> None:
        self._folder = os.path.abspath(folder)
        self._files_made = 0
        self._opened = os.open(folder, os.O_PATH)
        self._empty_since_ns = -1

    def write(self, data: memoryview) -> Path:
        from pathlib import Path

        self._files_made += 1
        path = Path(self._folder, f"argument-{self._files_made}")
        with open(path, "wb") as file:
            file.write(data)
        return path

    def empty(self) -> None:
        # Several times cheaper than listing it. To remove or rename the folder changes this too.
        if os.fstat(self._opened).st_ctime_ns != self._empty_since_ns:
            self._look_through()

    def _look_through(self) -> None:
        try:
            self._opened, before = os.open(self._folder, os.O_PATH), self._opened
            os.close(before)
            changed_ns = os.fstat(self._opened).st_ctime_ns
            tick_ns = _TICK_NS if changed_ns % 1_000_000_000 else _TICK_OF_WHOLE_SECONDS_NS
            is_settled = time.time_ns() - changed_ns > tick_ns
            if os.listdir(self._folder):
                _remove_contents(self._folder)
            elif is_settled:
                self._empty_since_ns = changed_ns
        except FileNotFoundError:
            os.makedirs(self._folder, 0o700, exist_ok=True)
        except PermissionError:
            os.chmod(self._folder, 0o700)
            _remove_contents(self._folder)


def _remove_contents(top: str) -> None:
    """Removes what it can: a subprocess may still be writing. The rest goes after a later call."""
    folders = [top]
    for folder in folders:
        try:
            if folder is not top:
                os.chmod(folder, 0o700)
            entries = list(os.scandir(folder))
        except OSError:
            continue
        for entry in entries:
            try:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    os.unlink(entry.path)
            except OSError:
                continue
    for folder in reversed(folders[1:]):
        try:
            os.rmdir(folder)
        except OSError:
            continue
