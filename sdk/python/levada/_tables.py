"""Tables of pandas, polars and Arrow, which travel as an Arrow IPC file."""

from __future__ import annotations

import importlib
import io
import sys
import warnings
import weakref
from typing import Any

import levada

from ._pieces import Piece, Streamed

_MAGIC = b"ARROW1"
_UNNAMED_INDEX = "__index_level_0__"
# With more columns than this, pandas works better on a copy in few blocks.
_MOST_SHARED_COLUMNS = 64


def write_table(table: Any, kind: str) -> Piece:
    if kind == "polars":
        return Piece(_write_polars(table), {"table": kind})
    return Piece(_ArrowFile(_from_pandas(table) if kind == "pandas" else table), {"table": kind})


def read_table(piece: Piece, kind: str) -> Any:
    if piece.data[: len(_MAGIC)] != _MAGIC or (piece.format and "table" not in piece.format):
        raise ValueError("it is no table, and no Arrow IPC file")
    is_from_pandas = (piece.format or {}).get("table") == "pandas"
    if kind == "polars" and "pyarrow" not in sys.modules and not is_from_pandas:
        return _library("polars").read_ipc(piece.data.tobytes())
    arrow = _library("pyarrow")
    table = arrow.ipc.open_file(arrow.py_buffer(piece.data)).read_all()
    if is_from_pandas and kind != "pandas":
        table = _without_row_numbers(table)
    if kind == "polars":
        return _library("polars").from_arrow(table, rechunk=False)
    return _to_pandas(table) if kind == "pandas" else table


def _without_row_numbers(table: Any) -> Any:
    """A filter leaves a pandas table an unnamed index of integers, which is none of its data."""
    is_numbers = sys.modules["pyarrow"].types.is_integer
    if table.schema.pandas_metadata["index_columns"] != [_UNNAMED_INDEX]:
        return table
    return table.drop([_UNNAMED_INDEX]) if is_numbers(table[_UNNAMED_INDEX].type) else table


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise TypeError(f"this table needs {name}; add that to the requirements") from None


class _ArrowFile(Streamed):
    has_no_gaps = True

    def __init__(self, table: Any) -> None:
        self._arrow = arrow = sys.modules["pyarrow"]
        if isinstance(table, arrow.RecordBatch):
            table = arrow.Table.from_batches([table])
        # A file has one dictionary for each column.
        self._table = table.unify_dictionaries()
        counter = arrow.MockOutputStream()
        self._write(counter)
        self.length = counter.size()

    def write_to(self, target: memoryview) -> None:
        self._write(self._arrow.FixedSizeBufferWriter(self._arrow.py_buffer(target)))

    def _write(self, sink: Any) -> None:
        with self._arrow.ipc.new_file(sink, self._table.schema) as file:
            file.write_table(self._table)
            if not self._table.num_rows:
                # Categories are written only with a batch.
                columns = [(it.chunks or [it.combine_chunks()])[0] for it in self._table.columns]
                file.write_batch(self._arrow.record_batch(columns, schema=self._table.schema))


def _write_polars(table: Any) -> memoryview:
    polars, file = sys.modules["polars"], io.BytesIO()
    for name, dtype in table.schema.items():
        if dtype == polars.Object:
            raise TypeError(f"its column {name!r} holds Python objects")
    table.rechunk().write_ipc(file, compat_level=polars.CompatLevel.oldest())
    return file.getbuffer()


def _from_pandas(frame: Any) -> Any:
    arrow = _library("pyarrow")
    try:
        with warnings.catch_warnings():
            # pyarrow warns where it would turn names into text.
            warnings.simplefilter("error", UserWarning)
            # A named range would otherwise be only a note, which other libraries do not read.
            keeps_index = True if frame.index.name is not None else None
            if columns := _plain_numbers(frame):
                table = arrow.Table.from_arrays(columns, schema=arrow.Schema.from_pandas(frame))
            else:
                table = arrow.Table.from_pandas(frame, preserve_index=keeps_index, nthreads=1)
    except (arrow.ArrowException, OverflowError, UserWarning) as error:
        raise TypeError("; ".join(map(str, error.args))) from None
    for field, dtype in zip(table.schema, frame.dtypes):
        if dtype == "object" and "struct<" in str(field.type):
            raise TypeError(
                f"its column {field.name!r} holds dicts, which would gain each other's keys"
            )
    return table


def _plain_numbers(frame: Any) -> list[Any] | None:
    """The columns, if all are numbers with no NaN. pyarrow's own search for NaN is slow."""
    numpy, index = sys.modules["numpy"], frame.index
    if type(index).__name__ != "RangeIndex" or index.name is not None or frame.empty:
        return None
    if not all(isinstance(it, numpy.dtype) and it.kind in "iuf" for it in frame.dtypes):
        return None
    columns = [column.to_numpy() for _, column in frame.items()]
    has_nan = any(it.dtype.kind == "f" and numpy.isnan(it.min()) for it in columns)
    return None if has_nan or not frame.columns.is_unique else columns


def _to_pandas(table: Any) -> Any:
    pandas = _library("pandas")
    objects = [
        it
        for it in (table.schema.pandas_metadata or {}).get("columns", ())
        if it["numpy_type"] == "object"
    ]
    copies_on_write = int(pandas.__version__.split(".")[0]) >= 3
    shares = copies_on_write and table.num_columns <= _MOST_SHARED_COLUMNS
    arrow = sys.modules["pyarrow"]
    for at, field in enumerate(table.schema):
        # Categories of polars have unsigned codes, which pandas has not.
        if arrow.types.is_dictionary(field.type) and str(field.type.index_type).startswith("u"):
            signed = arrow.dictionary(arrow.int64(), field.type.value_type, field.type.ordered)
            table = table.set_column(at, field.name, table[at].cast(signed))
    frame = table.to_pandas(split_blocks=shares, use_threads=False)
    for at, field in enumerate(() if table.schema.pandas_metadata else table.schema):
        # As floats, large integers would be rounded.
        if arrow.types.is_integer(field.type) and table[at].null_count:
            name = str(field.type).replace("u", "U").replace("i", "I")
            nullable = {field.type: pandas.api.types.pandas_dtype(name)}
            frame.isetitem(at, table[at].to_pandas(types_mapper=nullable.get))
    for column in objects:
        # Arrow gives these back as floats or arrays.
        if column["pandas_type"].startswith(("int", "uint", "list")) and column["name"] in frame:
            values = table[column["field_name"]].to_pylist()
            frame[column["name"]] = pandas.Series(values, frame.index, object)
    if not copies_on_write:
        return frame.copy()
    # pandas copies a column before it changes one that another frame has too, so the read-only
    # memory is never written while that other frame lives.
    shared = frame.copy(deep=False)
    if lane := levada._current_lane():
        lane.held_for_call.append(frame)
    weakref.finalize(shared, id, frame)
    return shared
