"""NumPy arrays, which travel as their bytes in C order, with a `dtype` and a `shape`."""

from __future__ import annotations

import sys
from typing import Any

from ._pieces import Piece

_NPY = b"\x93NUMPY"


def write_array(array: Any) -> Piece:
    numpy = sys.modules["numpy"]
    if type(array).__name__ not in ("ndarray", "memmap", "recarray"):
        kind = type(array).__name__
        raise TypeError(f"a {kind} holds more than its elements; return plain arrays of its parts")
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects has no bytes to pass on")
    # As in a `.npy` file, the fields of a record are a Python literal.
    described = numpy.lib.format.dtype_to_descr(array.dtype)
    dtype = described if isinstance(described, str) else ascii(described)
    if _read_dtype(dtype) != array.dtype:
        raise TypeError(f"the dtype {array.dtype} is not one of NumPy's own")
    flat = numpy.ascontiguousarray(array).reshape(-1)
    data = memoryview(flat.view("B") if array.nbytes else b"")
    return Piece(data, {"dtype": dtype, "shape": list(array.shape)})


def read_array(piece: Piece) -> Any:
    import numpy

    if piece.format and "dtype" in piece.format:
        dtype = _read_dtype(piece.format["dtype"])
        if dtype.hasobject:
            raise ValueError("an array cannot hold Python objects")
        if not piece.data.nbytes:
            return numpy.empty(piece.format["shape"], dtype)
        return numpy.frombuffer(piece.data, dtype).reshape(piece.format["shape"])
    if piece.format or piece.data[: len(_NPY)] != _NPY:
        found = "a table" if piece.format else "bytes that are no array and no .npy file"
        raise ValueError(f"it is {found}")
    import io

    return numpy.load(io.BytesIO(piece.data), allow_pickle=False)


def _read_dtype(text: str) -> Any:
    numpy = sys.modules["numpy"]
    if not text.startswith("["):
        return numpy.dtype(text)
    import ast

    return numpy.lib.format.descr_to_dtype(ast.literal_eval(text))
