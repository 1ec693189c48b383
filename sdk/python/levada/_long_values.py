"""Keeps two of Python's costs for long values out of a call: collecting them, and freeing them."""

from __future__ import annotations

import gc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._decode import Reader


class LongValues:
    """For an instance that has one call at a time."""

    def __init__(self) -> None:
        self.kept: list[object] = []
        """What is freed after the answer, while the next step runs."""
        self._usual_threshold = self._raised_threshold = 0

    def read(self, reader: Reader) -> Any:
        """The arguments. None of their objects is garbage, so they bring no collection nearer."""
        if not gc.isenabled():
            return reader.read()[1]
        gc.disable()
        try:
            arguments = reader.read()[1]
            new_objects, threshold = gc.get_count()[0], gc.get_threshold()[0]
            if 0 < threshold < new_objects:
                self._usual_threshold, self._raised_threshold = threshold, threshold + new_objects
                gc.set_threshold(self._raised_threshold)
                gc.callbacks.append(self._restore_threshold)
            return arguments
        finally:
            gc.enable()

    def end_call(self) -> None:
        self.kept.clear()
        if self._raised_threshold:
            self._restore_threshold()
            self._raised_threshold = 0
            gc.callbacks[:] = [it for it in gc.callbacks if it != self._restore_threshold]

    def _restore_threshold(self, *_: object) -> None:
        # The function may have set its own.
        if gc.get_threshold()[0] == self._raised_threshold:
            gc.set_threshold(self._usual_threshold)
