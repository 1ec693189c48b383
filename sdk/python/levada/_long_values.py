"""Moves two of Python's costs for long values behind the answer: collecting, and freeing."""

from __future__ import annotations

import gc
from sys import getallocatedblocks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._decode import Reader

# A shorter text is not worth a look at the heap.
_LONG_TEXT_BYTES = 256 << 10


class LongValues:
    """For an instance that has one call at a time."""

    def __init__(self) -> None:
        self.result: object = None
        """Freed while the next step runs, so it must hold nothing with a finaliser or a view."""
        self._owes_collection = False

    def read(self, reader: Reader) -> Any:
        """The arguments. The collector would go through them at once, and find no garbage."""
        if reader.text_bytes() < _LONG_TEXT_BYTES or not gc.isenabled():
            return reader.read()[1]
        gc.collect(1)
        gc.disable()
        try:
            heap_size = getallocatedblocks()
            arguments = reader.read()[1]
            # Then it costs less to go through the rest of the heap, once they are gone.
            if gc.get_count()[0] > heap_size > 0:
                # This puts every object in the oldest generation, and looks at none.
                gc.freeze()
                gc.unfreeze()
                self._owes_collection = True
            return arguments
        finally:
            gc.enable()

    def end_call(self) -> None:
        self.result = None
        # The collector does not know that its oldest generation has grown.
        if self._owes_collection and gc.isenabled():
            self._owes_collection = False
            gc.collect()
