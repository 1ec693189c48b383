"""The socket to the agent, and the layouts of docs/instance-protocol.md."""

from __future__ import annotations

import _socket
from _struct import Struct, pack, unpack_from
from os import sched_yield
from select import POLLIN, poll
from time import monotonic

from . import _process
from ._patience import Patience

PROTOCOL = 1

INIT, MAP, FORGET, CALL, GRANTED, CONTROL, LANE, RING = range(1, 9)
READY, ALLOC, RETURN, RAISE, PRINT = range(16, 21)

HEADER = Struct("<IB")
BODY = HEADER.size
U32 = Struct("<I")
PART = Struct("<iIIQ")
BYTES_PART, FORMAT_PART = -1, -2
INLINE = 0

# Under the size at which malloc turns to mmap.
_READ_BYTES = 96 << 10
# Linux passes at most this many descriptors at once.
_ANCILLARY_BYTES = _socket.CMSG_SPACE(253 * 4)


def framed(kind: int, body: bytes) -> bytes:
    return HEADER.pack(len(body), kind) + body


def pack_numbers(numbers: list[int]) -> bytes:
    """A count, and that many `u32`."""
    return pack(f"<I{len(numbers)}I", len(numbers), *numbers)


def unpack_numbers(frame: bytes) -> tuple[int, ...]:
    """A body that is nothing but `u32`."""
    return unpack_from(f"<{(len(frame) - BODY) // 4}I", frame, BODY)


class Channel:
    """Does not return once the agent has gone: it ends the process."""

    def __init__(self, socket: _socket.socket, *, may_spin: bool) -> None:
        self._socket = socket
        # A handler may have set a default timeout for all sockets.
        socket.setblocking(True)
        self._may_spin = may_spin
        self._unread = b""
        self._poll = poll()
        self._poll.register(self._socket.fileno(), POLLIN)
        self._patience = Patience()
        self.descriptors: list[int] = []

    @classmethod
    def connect(cls, path: str) -> Channel:
        socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        socket.connect(path)
        return cls(socket, may_spin=True)

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_unread(self) -> bool:
        return bool(self._unread)

    def close(self) -> None:
        self._socket.close()

    def send(self, frame: bytes) -> None:
        try:
            self._socket.sendall(frame, _socket.MSG_NOSIGNAL)
        except ConnectionError:
            _process.end_group()

    def receive(self) -> tuple[int, bytes]:
        """The next frame's kind, and the whole frame: its body starts at `BODY`."""
        frame = self._unread or self._read()
        while len(frame) < BODY:
            frame += self._read()
        length, kind = HEADER.unpack_from(frame)
        if len(frame) == BODY + length:
            self._unread = b""
            return kind, frame
        return kind, self._cut(frame, BODY + length)

    def _cut(self, start: bytes, length: int) -> bytes:
        chunks = []
        chunk = start
        while len(chunk) < length:
            chunks.append(chunk)
            length -= len(chunk)
            chunk = self._read()
        chunks.append(chunk[:length])
        self._unread = chunk[length:]
        return b"".join(chunks)

    def _spin(self, until: float) -> None:
        is_readable = self._poll.poll
        now = 0.0
        while now < until and not is_readable(0):
            sched_yield()
            now = monotonic()
        self._patience.note_spin(now - until, now)

    def _read(self) -> bytes:
        began, patience = monotonic(), self._patience
        if self._may_spin and patience.window and began > patience.paused_until:
            self._spin(began + patience.window)
        try:
            data, ancillary, flags, _ = self._socket.recvmsg(
                _READ_BYTES, _ANCILLARY_BYTES, _socket.MSG_CMSG_CLOEXEC
            )
        except ConnectionError:
            data = b""
        patience.note_wait(monotonic() - began)
        if not data:
            _process.end_group()
        if flags & _socket.MSG_CTRUNC:
            raise SystemExit("levada: too many open files to receive shared memory")
        for _, _, descriptors in ancillary:
            self.descriptors += memoryview(descriptors).cast("i")
        return data
