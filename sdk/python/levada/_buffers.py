"""The shared memory that the agent has lent to this instance."""

from __future__ import annotations

import gc
import os
from _struct import pack, unpack_from
from mmap import PROT_READ, PROT_WRITE, mmap
from sys import getrefcount

from ._channel import ALLOC, BODY, FORGET, GRANTED, INLINE, MAP, Channel, framed, unpack_numbers

_OVERWRITES = 1 << 63
_MADV_POPULATE_WRITE = 23
# The table of mappings, and the argument of `getrefcount`.
_OWN_REFERENCES = 2
_FEW_HELD = 4


class Buffers:
    def __init__(self, channel: Channel, inline_bytes: int) -> None:
        self.inline_bytes = inline_bytes
        self.mappings: dict[int, mmap] = {}
        self.viewed: set[int] = set()
        """Those of which the function may have a view."""
        self._channel = channel
        self._writable_now: dict[int, int] = {}
        """What `levada.buffer` gave in this call, by the `id` of its mapping."""
        self._populated_bytes: dict[int, int] = {}
        self._held: set[int] = set()
        self._collect_fully_above = _FEW_HELD

    def handle(self, kind: int, frame: bytes) -> None:
        if kind == MAP:
            number, capacity, writable = unpack_from("<IQB", frame, BODY)
            descriptor = self._channel.descriptors.pop(0)
            access = PROT_READ | PROT_WRITE if writable else PROT_READ
            try:
                self.mappings[number] = mmap(descriptor, capacity, prot=access)
            except OSError as error:
                # The agent believes it mapped, so this instance cannot go on.
                raise SystemExit(f"levada: cannot map {capacity} bytes: {error}") from None
            os.close(descriptor)
        elif kind == FORGET:
            for number in unpack_numbers(frame):
                self.mappings.pop(number, None)
                self._populated_bytes.pop(number, None)
        # A call that was interrupted while it allocated leaves the answer unread.
        elif kind != GRANTED:
            raise SystemExit(f"levada: unexpected frame of kind {kind} from the agent")

    def allocate(self, sizes: list[int], *, overwrites: bool = False) -> tuple[int, ...]:
        """A buffer for each size, or `INLINE` where the agent has none.

        They hold zeros, unless the caller says that it overwrites every byte.
        """
        asked = [size | _OVERWRITES for size in sizes] if overwrites else sizes
        self._channel.send(framed(ALLOC, pack(f"<{len(sizes)}Q", *asked)))
        kind, frame = self._channel.receive()
        while kind != GRANTED:
            self.handle(kind, frame)
            kind, frame = self._channel.receive()
        numbers = unpack_numbers(frame)
        for number, size in zip(numbers, sizes):
            if number != INLINE and size > self._populated_bytes.get(number, 0):
                self._populate(number, size)
        return numbers

    def _populate(self, number: int, size: int) -> None:
        """One system call is several times faster than a fault for each page."""
        self._populated_bytes[number] = size
        try:
            self.mappings[number].madvise(_MADV_POPULATE_WRITE, 0, size)
        except OSError:  # Before Linux 5.14.
            return

    def view(self, number: int, length: int) -> memoryview:
        self.viewed.add(number)
        return memoryview(self.mappings[number])[:length]

    def writable_view(self, size: int) -> memoryview | None:
        (number,) = self.allocate([size])
        if number == INLINE:
            return None
        self._writable_now[id(self.mappings[number])] = number
        return self.view(number, size)

    def claim(self, view: memoryview) -> int:
        """The buffer of this call that `view` starts, else `INLINE`. Gives each only once."""
        owner: object = view
        while isinstance(owner, memoryview) or hasattr(owner, "__array_interface__"):
            owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
        number = self._writable_now.get(id(owner))
        if number is None:
            return INLINE
        # A view does not tell its address, but only one at the start sees the first byte change.
        mapping = self.mappings[number]
        before = view[0]
        mapping[0] ^= 0xFF
        is_at_start = view[0] != before
        mapping[0] ^= 0xFF
        return self._writable_now.pop(id(mapping)) if is_at_start else INLINE

    def end_call(self) -> set[int]:
        """Gives the buffers of which views live on. The caller must have dropped its own."""
        self._writable_now.clear()
        self._drop_unviewed()
        if not self.viewed <= self._held:
            # Only garbage may hold them. A full collection is slow, so those are spaced out.
            fully = len(self.viewed) > self._collect_fully_above
            gc.collect(2 if fully else 1)
            self._drop_unviewed()
            if fully:
                self._collect_fully_above = max(_FEW_HELD, 2 * len(self.viewed))
        self._held = set(self.viewed)
        return self._held

    def _drop_unviewed(self) -> None:
        mappings = self.mappings
        self.viewed = {
            number for number in self.viewed if getrefcount(mappings[number]) > _OWN_REFERENCES
        }
