"""From Python objects to JSON, and the bytes that fill its holes."""

from __future__ import annotations

from _json import encode_basestring, make_encoder

from ._core import native
from ._pieces import Piece

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

MAX_DEPTH = 100
MIN_INTEGER = -(1 << 63)
MAX_INTEGER = (1 << 64) - 1

# A lone surrogate, which no valid result contains.
_PLACEHOLDER = "\udc00"
_CONTAINERS = (dict, list, tuple)
_SUBCLASSES: list[tuple[Any, Callable[[Any], object]]] = [
    (str, str.__str__),
    (int, int.__int__),
    (float, float.__float__),
    ((list, tuple), list),
    (dict, lambda item: dict(item.items())),
]


class Encoder:
    """Serves one call at a time."""

    def __init__(self) -> None:
        self.was_plain = False
        """True if the latest value is known to hold objects of JSON's own classes alone."""
        self._pieces: list[Piece] = []
        # It need not look for cycles, which are found too deep.
        self._write = make_encoder(
            None, self._default, encode_basestring, None, ":", ",", False, False, False
        )

    def encode(self, value: object) -> tuple[bytes, Sequence[tuple[int, Piece]]]:
        """The value's JSON, and for each hole its offset and its bytes."""
        if native:
            try:
                self.was_plain = True
                text, holes = native.encode(value, self._note_stand_in, Piece)
                return text, holes or ()
            except (TypeError, ValueError, RecursionError):
                self.was_plain = False
        return self._encode_in_python(value)

    def _note_stand_in(self, item: object) -> object:
        self.was_plain = False
        return _stand_in_for_native(item)

    def _encode_in_python(self, value: object) -> tuple[bytes, Sequence[tuple[int, Piece]]]:
        try:
            if _is_surely_within_limits((value,), 0):
                text = "".join(self._write(value, 0))
                return self._cut_holes(text) if self._pieces else (text.encode(), ())
        except (TypeError, ValueError, RecursionError):
            pass
        finally:
            self._pieces.clear()
        from ._flaws import make_plain

        try:
            return self._cut_holes("".join(self._write(make_plain(value), 0)))
        finally:
            self._pieces.clear()

    def _default(self, item: object) -> object:
        if isinstance(item, bytes):
            item = Piece(memoryview(item), None)
        elif not isinstance(item, Piece):
            from ._stand_ins import stand_in

            item = stand_in(item)
        if isinstance(item, Piece):
            self._pieces.append(item)
            return _PLACEHOLDER
        if not _is_surely_within_limits((item,), 0):
            raise ValueError("it needs a closer look")
        return item

    def _cut_holes(self, text: str) -> tuple[bytes, list[tuple[int, Piece]]]:
        parts = [part.encode() for part in text.split(f'"{_PLACEHOLDER}"')]
        if len(parts) != len(self._pieces) + 1:
            raise ValueError("the result has a lone surrogate")
        holes = []
        offset = 0
        for part, piece in zip(parts, self._pieces):
            offset += len(part)
            holes.append((offset, piece))
            offset += len(b'""')
        return b'""'.join(parts), holes


def _stand_in_for_native(item: Any) -> object:
    """The native core knows only JSON's own classes, so a subclass becomes one of those."""
    if isinstance(item, bytes):
        return Piece(memoryview(item), None)
    for kind, plain in _SUBCLASSES:
        if isinstance(item, kind):
            return plain(item)
    from ._stand_ins import stand_in

    return stand_in(item)


def _is_surely_within_limits(items: Iterable[Any], depth: int) -> bool:
    """Looks for what the encoder would write but Levada cannot carry."""
    for item in items:
        kind = type(item)
        if kind is str or kind is float:
            continue
        if kind is int or isinstance(item, int):
            if not MIN_INTEGER <= item <= MAX_INTEGER:
                return False
        elif isinstance(item, _CONTAINERS):
            if isinstance(item, dict):
                for key in item:
                    if type(key) is not str:
                        # Only keys of different types can be the same as text.
                        if len(set(map(type, item))) > 1:
                            return False
                        break
                item = item.values()
            if depth == MAX_DEPTH or not _is_surely_within_limits(item, depth + 1):
                return False
    return True
