"""From a value on the wire to Python objects."""

from __future__ import annotations

import gc
from _json import make_scanner

from ._buffers import Buffers
from ._channel import BYTES_PART, FORMAT_PART, INLINE, PART
from ._core import native
from ._pieces import Piece

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_HOLE_BYTES = len('""')
_LONG_TEXT_BYTES = 16 << 10


class _ScannerSettings:
    strict = True
    object_hook = None
    object_pairs_hook = None
    parse_float = float
    parse_int = int

    def __init__(self, fillings: list[object]) -> None:
        self._fillings = fillings[::-1]

    def parse_constant(self, _: str) -> object:
        """Holes are respelled `NaN`, which is not JSON and so cannot be a user's."""
        return self._fillings.pop()


_scan = make_scanner(_ScannerSettings([]))  # type: ignore[arg-type]


def parse_json(
    text: bytes | memoryview, start: int = 0, holes: Sequence[tuple[int, object]] = ()
) -> Any:
    """The value of the text from `start` on. A hole is an offset from there, and what fills it."""
    # The collector would go through the new objects again and again, and find no garbage.
    if len(text) > _LONG_TEXT_BYTES and gc.isenabled():
        gc.disable()
        try:
            return parse_json(text, start, holes)
        finally:
            gc.enable()
    if native:
        try:
            return native.decode(text, start, holes)
        except ValueError:
            pass
    return _parse_in_python(memoryview(text)[start:], holes)


def _parse_in_python(text: memoryview, holes: Sequence[tuple[int, object]]) -> Any:
    if not holes:
        return _scan(str(text, "utf-8").lstrip(), 0)[0]
    starts = [0, *(offset + _HOLE_BYTES for offset, _ in holes)]
    ends = [*(offset for offset, _ in holes), len(text)]
    spelled = b"NaN".join(text[start:end] for start, end in zip(starts, ends))
    scan = make_scanner(_ScannerSettings([filling for _, filling in holes]))  # type: ignore[arg-type]
    return scan(spelled.decode().lstrip(), 0)[0]


class Reader:
    """Reads a value's parts from a frame. Bytes come out as pieces, or as what was returned."""

    def __init__(self, frame: bytes, first_part: int, buffers: Buffers, *, as_pieces: bool) -> None:
        self.has_pieces = False
        self._frame = memoryview(frame)
        self._position = first_part
        self._buffers = buffers
        self._as_pieces = as_pieces

    def text_bytes(self) -> int:
        """How much JSON is left to read. An earlier step's long result is a part of its own."""
        total, position = 0, self._position
        while position < len(self._frame):
            holes, _, number, length = PART.unpack_from(self._frame, position)
            position += PART.size + (length if number == INLINE else 0)
            total += 0 if holes == BYTES_PART else length
        return total

    def read(self, format: dict[str, Any] | None = None) -> tuple[int, Any]:
        """The next value, after the offset of the hole that it fills."""
        holes, offset, number, length = PART.unpack_from(self._frame, self._position)
        self._position += PART.size
        if number == INLINE:
            data = self._frame[self._position : self._position + length]
            self._position += length
        else:
            data = self._buffers.view(number, length)

        if holes == FORMAT_PART:
            return offset, self.read(parse_json(data))[1]
        if holes != BYTES_PART:
            return offset, parse_json(data, 0, [self.read() for _ in range(holes)])
        if not (self._as_pieces or format):
            return offset, data.tobytes()
        # Within the frame it would be unaligned, and would keep the whole frame alive.
        piece = Piece(memoryview(data.tobytes()) if number == INLINE else data.toreadonly(), format)
        self.has_pieces = True
        return offset, piece if self._as_pieces else piece.as_returned()
