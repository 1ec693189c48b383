"""Bytes in a value, with the format that makes them an array or a table."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Piece:
    __slots__ = ("data", "format")

    def __init__(self, data: Any, format: dict[str, Any] | None) -> None:
        self.data = data
        """On arrival a read-only view. In a result it may also be a file or a `Streamed`."""
        self.format = format

    def as_returned(self) -> object:
        """What arrives where no annotation asks for something else."""
        if self.format and "dtype" in self.format:
            from ._arrays import read_array

            return read_array(self)
        if self.format and "table" in self.format:
            from ._tables import read_table

            return read_table(self, self.format["table"])
        return self.data.tobytes()


class Streamed:
    """Bytes that are made only when it is known where they go."""

    length: int
    # True if `write_to` writes every byte. A copy of records leaves their padding as it was.
    has_no_gaps = False

    def write_to(self, target: memoryview) -> None:
        raise NotImplementedError
