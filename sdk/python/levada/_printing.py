"""Streams that hand what is printed to the call that prints it."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from typing import Any


class _Sink(io.RawIOBase):
    def __init__(self, descriptor: int, take: Callable[[bytes], bool]) -> None:
        self._descriptor = descriptor
        self._take = take
        self.name = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        whole = rest = bytes(data)
        if not self._take(whole):
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        return len(whole)


class _Stream(io.TextIOWrapper):
    def write(self, text: str) -> int:
        """Keeps nothing back, which another call's write would take along."""
        self.buffer.write(str.encode(text, "utf-8", "backslashreplace"))
        return len(text)


def redirect(take: Callable[[bytes], bool]) -> None:
    """What `take` declines goes to the instance's own output."""
    sys.stdout, sys.stderr = (_Stream(_Sink(number, take), "utf-8") for number in (1, 2))
