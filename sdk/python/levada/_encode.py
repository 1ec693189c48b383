"""From Python objects to JSON, and the bytes that fill its holes."""

from __future__ import annotations

import sys
from _json import encode_basestring, make_encoder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from pathlib import Path
    from typing import Any, Union

    Blob = Union[memoryview, Path]

MAX_DEPTH = 100
MIN_INTEGER = -(1 << 63)
MAX_INTEGER = (1 << 64) - 1

# A lone surrogate, which no valid result contains.
_PLACEHOLDER = "\udc00"
_CONTAINERS = (dict, list, tuple)
_blobs: list[Blob] = []


def convert(item: Any) -> bool | int | float | Blob:
    """What stands for an object that JSON has no type for."""
    if isinstance(item, bytes):
        return memoryview(item)
    if _is_instance(item, "numpy", "generic"):
        number = {"b": bool, "i": int, "u": int, "f": float}.get(item.dtype.kind)
        if number is None:
            raise TypeError(f"a NumPy {type(item).__name__} is not a JSON number")
        return number(item)  # type: ignore[no-any-return]
    if _is_instance(item, "pathlib", "Path"):
        path: Path = item
        if not path.is_file():
            raise ValueError(f"there is no file at {path}")
        return path
    return _flat_view(item)


def _is_instance(item: object, module: str, name: str) -> bool:
    """Imports nothing: if the module is not loaded, the object cannot be of its class."""
    return isinstance(item, getattr(sys.modules.get(module), name, ()))


def _flat_view(item: Any) -> memoryview:
    try:
        view = memoryview(item)
    except TypeError:
        raise TypeError(f"an object of type {type(item).__name__} is not JSON or bytes") from None
    if view.format == "O" or getattr(getattr(item, "dtype", None), "hasobject", False):
        raise TypeError("an array of Python objects has no bytes to pass on")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _default(item: object) -> object:
    converted = convert(item)
    if isinstance(converted, (int, float)):
        return converted
    _blobs.append(converted)
    return _PLACEHOLDER


# It need not look for cycles, since `_is_surely_within_limits` finds them too deep.
_write = make_encoder(None, _default, encode_basestring, None, ":", ",", False, False, False)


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


def encode(value: object) -> tuple[bytes, Sequence[tuple[int, Blob]]]:
    """The value's JSON, and for each hole its offset and its bytes."""
    if not _is_surely_within_limits((value,), 0):
        _raise_first_flaw(value)
    try:
        text = "".join(_write(value, 0))
        return _cut_holes(text) if _blobs else (text.encode(), ())
    except (TypeError, ValueError):
        _raise_first_flaw(value)
        raise
    finally:
        _blobs.clear()


def _cut_holes(text: str) -> tuple[bytes, list[tuple[int, Blob]]]:
    pieces = [piece.encode() for piece in text.split(f'"{_PLACEHOLDER}"')]
    if len(pieces) != len(_blobs) + 1:
        raise ValueError("the result has a lone surrogate")
    holes = []
    offset = 0
    for piece, blob in zip(pieces, _blobs):
        offset += len(piece)
        holes.append((offset, blob))
        offset += len(b'""')
    return b'""'.join(pieces), holes


def _raise_first_flaw(value: object) -> None:
    from ._flaws import raise_first

    raise_first(value)
