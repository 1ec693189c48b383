"""What travels in place of an object that JSON has no type for."""

from __future__ import annotations

import sys

from ._pieces import Piece

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def stand_in(item: Any) -> object:
    """A scalar, a container that may hold more such objects, or a `Piece`."""
    kind = type(item)
    if kind not in _by_class:
        if len(_by_class) > _REMEMBERED_CLASSES:
            _by_class.clear()
        _by_class[kind] = _choose(kind) or _bytes
    return _by_class[kind](item)


def _choose(kind: type) -> Callable[[Any], object] | None:
    """Imports nothing: if a module is not loaded, the object cannot be of its class."""
    for module, name, convert in _CLASSES:
        if issubclass(kind, vars(sys.modules.get(module, sys)).get(name, ())):
            return convert
    if hasattr(kind, "__pydantic_fields_set__") or hasattr(kind, "__fields_set__"):
        return _model
    if hasattr(kind, "__dataclass_fields__"):
        from ._models import dataclass_writer

        return dataclass_writer(kind)
    return None


def _bytes(item: Any) -> Piece:
    try:
        view = memoryview(item)
    except TypeError:
        raise TypeError(f"an object of type {type(item).__name__} is not JSON or bytes") from None
    if view.format == "O":
        raise TypeError("an array of Python objects has no bytes to pass on")
    is_flat = view.c_contiguous and view.nbytes
    return Piece(view.cast("B") if is_flat else memoryview(view.tobytes()), None)


def _file(path: Any) -> Piece:
    if not path.is_file():
        raise ValueError(f"there is no file at {path}")
    return Piece(path, None)


def _number(item: Any) -> object:
    number = {"b": bool, "i": int, "u": int, "f": float}.get(item.dtype.kind)
    if number is None:
        raise TypeError(f"a NumPy {type(item).__name__} is not a JSON number")
    return number(item)


def _array(item: Any) -> object:
    from ._arrays import write_array

    is_number = type(item).__name__ == "ndarray" and not item.shape and item.dtype.kind in "biuf"
    return _number(item) if is_number else write_array(item)


def _table(kind: str) -> Callable[[Any], object]:
    def write(item: Any) -> Piece:
        from ._tables import write_table

        return write_table(item, kind)

    return write


def _series(item: Any) -> object:
    raise TypeError("a Series is no table or array; return its to_frame() or to_numpy()")


def _moment(item: Any) -> str:
    if item != item:
        raise ValueError("JSON has no NaT; return None")
    return str(item.isoformat())


def _seconds(item: Any) -> float:
    seconds = float(item.total_seconds())
    if sys.modules["datetime"].timedelta(seconds=seconds) != item:
        raise ValueError(f"{item} is too exact for a number of seconds")
    return seconds


def _members(item: Any) -> list[object]:
    """In order where they have one, so that equal sets give equal values."""
    try:
        return sorted(item)
    except TypeError:
        return sorted(item, key=repr)


def _model(item: Any) -> object:
    from ._models import dump

    return dump(item, lambda kind: _choose(kind) is not None)


_REMEMBERED_CLASSES = 1000
_by_class: dict[type, Callable[[Any], object]] = {}
_CLASSES: list[tuple[str, str, Callable[[Any], object]]] = [
    ("builtins", "memoryview", _bytes),
    ("builtins", "bytearray", _bytes),
    ("builtins", "set", _members),
    ("builtins", "frozenset", _members),
    ("enum", "Enum", lambda item: item.value),
    ("datetime", "date", _moment),
    ("datetime", "time", _moment),
    ("datetime", "timedelta", _seconds),
    ("decimal", "Decimal", str),
    ("uuid", "UUID", str),
    ("pathlib", "Path", _file),
    ("numpy", "generic", _number),
    ("numpy", "ndarray", _array),
    ("pandas", "DataFrame", _table("pandas")),
    ("pandas", "Series", _series),
    ("polars", "DataFrame", _table("polars")),
    ("polars", "Series", _series),
    ("pyarrow", "Table", _table("arrow")),
    ("pyarrow", "RecordBatch", _table("arrow")),
]
