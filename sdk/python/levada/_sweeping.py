"""Removes the temporary files that a call leaves, except those that something still refers to."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable

from ._references import paths_in_use

# Searches through memory may take this share of the time, after a first allowance.
_SEARCH_SHARE = 0.1
_ALLOWANCE_SECONDS = 2.0
_REMEMBERED_NAMES = 10_000
# What may wait for a later search, as no call would take it for its own: a name of `tempfile`'s
# with no suffix, or anything in an earlier call's folder.
_HIDDEN = re.compile(r"tmp\w{8}|.+/.+", re.DOTALL)
_NAME_GOES_ON = re.compile(r"[\w.-]")


class Sweeper:
    def __init__(self, disposable: Iterable[str]) -> None:
        self._declared = frozenset(disposable)
        self._disposable: set[str] = set()
        """Names that nothing kept the last time, and that need no new search."""
        self._kept: set[str] = set()
        self._waiting: set[str] = set()
        """What the next search will judge. Its paths are relative, or it would find them."""
        self._free_at = 0.0

    def sweep(self, folder: str, names: Collection[str], spellings: tuple[str, ...]) -> bool:
        """Judges these entries of a folder. False if some must wait for a later search.

        `spellings` are the paths of the temporary folder, and `folder` is relative to it.
        """
        for name in names:
            place = os.path.join(folder, name)
            if name in self._disposable or name in self._declared or name.startswith("argument-"):
                _remove(os.path.join(spellings[0], place))
            elif place not in self._kept:
                self._waiting.add(place)
        has_time = time.monotonic() + _ALLOWANCE_SECONDS / _SEARCH_SHARE > self._free_at
        if self._waiting and (has_time or not all(map(_HIDDEN.fullmatch, self._waiting))):
            self._search(spellings)
        return not self._waiting

    def _search(self, spellings: tuple[str, ...]) -> None:
        began = time.monotonic()
        top = spellings[0] + os.sep
        places = self._kept | self._waiting
        self._kept.clear()
        self._waiting.clear()
        in_use = "\0".join(set(paths_in_use(spellings)))
        if len(self._disposable) > _REMEMBERED_NAMES:
            self._disposable.clear()
        for place in places:
            # No pattern is made of the path, as `re` would keep it for the next search to find.
            rests = (rest for path in spellings for rest in in_use.split(f"{path}/{place}")[1:])
            if place in in_use and any(not _NAME_GOES_ON.match(rest) for rest in rests):
                self._kept.add(place)
                continue
            _remove(top + place)
            self._disposable.add(os.path.basename(place))
            if os.sep in place:
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.dirname(top + place))
        self._free_at = max(self._free_at, began) + (time.monotonic() - began) / _SEARCH_SHARE


def _remove(top: str) -> None:
    """Removes what it can: a subprocess may still be writing. The rest goes after a later call."""
    if os.path.islink(top) or not os.path.isdir(top):
        with contextlib.suppress(OSError):
            os.unlink(top)
        return
    folders = [top]
    for folder in folders:
        try:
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
    for folder in reversed(folders):
        try:
            os.rmdir(folder)
        except OSError:
            continue
