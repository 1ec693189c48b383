"""Lays out a result that has bytes or is large: each part inline or in a buffer."""

from __future__ import annotations

import os
import sys

from ._buffers import Buffers
from ._channel import BYTES_PART, FORMAT_PART, INLINE, PART, U32
from ._encode import Encoder
from ._pieces import Piece, Streamed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path
    from typing import Union

    Blob = Union[memoryview, Path, Streamed]


# One core cannot use all of the memory's speed, but a thread takes a while to start.
_BYTES_A_THREAD = 8 << 20
_MAX_THREADS = 4

# A format holds no bytes, so all threads can share this.
_encode_format = Encoder().encode


class Part:
    """Keeps no view of the function's memory, which would make a buffer look held."""

    __slots__ = ("buffer", "holes", "inline", "length", "offset")

    def __init__(self, holes: int, offset: int) -> None:
        self.holes = holes
        self.offset = offset
        self.buffer = INLINE
        self.length = 0
        self.inline = b""


def lay_out(text: bytes, holes: Sequence[tuple[int, Piece]], buffers: Buffers) -> list[Part]:
    sources: list[tuple[Part, Blob]] = [(Part(len(holes), 0), memoryview(text))]
    for offset, piece in holes:
        if piece.format:
            format = _encode_format(piece.format)[0]
            sources.append((Part(FORMAT_PART, offset), memoryview(format)))
        sources.append((Part(BYTES_PART, 0 if piece.format else offset), piece.data))
    to_copy = []
    for part, blob in sources:
        part.length = length_of(blob)
        if part.length <= buffers.inline_bytes:
            _put_inline(part, blob)
            continue
        if isinstance(blob, memoryview):
            part.buffer = buffers.claim(blob)
        if part.buffer == INLINE:
            to_copy.append((part, blob))
    _copy(to_copy, buffers)
    return [part for part, _ in sources]


def move_out_of(held: set[int], parts: list[Part], buffers: Buffers) -> None:
    """The function could still write to a held buffer, so its readers get a copy."""
    to_copy = [
        (part, memoryview(buffers.mappings[part.buffer])[: part.length])
        for part in parts
        if part.buffer in held
    ]
    _copy(to_copy, buffers)


def serialise(parts: list[Part]) -> list[bytes]:
    chunks = [U32.pack(len(parts))]
    for part in parts:
        chunks += PART.pack(part.holes, part.offset, part.buffer, part.length), part.inline
    return chunks


def length_of(blob: Blob) -> int:
    if isinstance(blob, Streamed):
        return blob.length
    return len(blob) if isinstance(blob, memoryview) else blob.stat().st_size


def bytes_of(blob: Blob) -> bytes:
    if isinstance(blob, Streamed):
        written = memoryview(bytearray(blob.length))
        blob.write_to(written)
        blob = written
    return blob.tobytes() if isinstance(blob, memoryview) else blob.read_bytes()


def _put_inline(part: Part, blob: Blob) -> None:
    part.buffer = INLINE
    part.inline = bytes_of(blob)
    part.length = len(part.inline)


def _copy(sources: Sequence[tuple[Part, Blob]], buffers: Buffers) -> None:
    if not sources:
        return
    overwrites = all(not isinstance(blob, Streamed) or blob.has_no_gaps for _, blob in sources)
    numbers = buffers.allocate([part.length for part, _ in sources], overwrites=overwrites)
    for (part, blob), number in zip(sources, numbers):
        part.buffer = number
        if number == INLINE:
            _put_inline(part, blob)
        elif isinstance(blob, memoryview):
            _copy_bytes(blob, memoryview(buffers.mappings[number])[: part.length])
        elif isinstance(blob, Streamed):
            blob.write_to(memoryview(buffers.mappings[number])[: part.length])
        else:
            with open(blob, "rb") as file:
                part.length = file.readinto(memoryview(buffers.mappings[number])[: part.length])


def _copy_bytes(source: memoryview, target: memoryview) -> None:
    # NumPy's copy lets go of the GIL, and Python's own does not.
    numpy = sys.modules.get("numpy")
    count = min(len(source) // _BYTES_A_THREAD, _MAX_THREADS)
    if numpy is None or count < 2 or (count := min(count, len(os.sched_getaffinity(0)))) < 2:
        target[:] = source
        return
    from concurrent.futures import ThreadPoolExecutor

    shares = [numpy.array_split(numpy.frombuffer(whole, "B"), count) for whole in (target, source)]
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(numpy.copyto, *shares))
