"""Writes to its own socket, behind the SDK's back."""

import os
import socket
import time
from struct import pack

import levada

READY, ALLOC, RETURN, RAISE = range(16, 20)
NOTHING_HELD = pack("<I", 0)


def frame(kind, body):
    return pack("<IB", len(body), kind) + body


def part(holes, offset, data, buffer=0, length=None):
    return pack("<iIIQ", holes, offset, buffer, len(data) if length is None else length) + data


def result(*parts, held=NOTHING_HELD):
    return frame(RETURN, held + pack("<I", len(parts)) + b"".join(parts))


def granted():
    return levada._current_lane()._buffers.allocate([1 << 20])[0]


def one_buffer_often():
    count, buffer = 20_000, granted()
    text = b"[" + b'"",' * count + b"0]"
    holes = (part(-1, 1 + 3 * n, b"", buffer, 64 << 10) for n in range(count))
    return result(part(count, 0, text), *holes)


def held_and_returned():
    buffer = granted()
    return result(part(1, 0, b'""'), part(-1, 0, b"", buffer, 1), held=pack("<II", 1, buffer))


FRAMES = {
    "noise": lambda: b"\xff" * 100,
    "unknown kind": lambda: frame(99, b""),
    "the agent's kind": lambda: frame(4, b""),
    "ready again": lambda: frame(READY, b""),
    "huge result": lambda: pack("<IB", 2**32 - 1, RETURN),
    "huge exception": lambda: pack("<IB", 1 << 30, RAISE),
    "huge request": lambda: pack("<IB", 1 << 30, ALLOC),
    "ragged request": lambda: frame(ALLOC, b"123"),
    "empty result": lambda: frame(RETURN, b""),
    "no parts": result,
    "countless parts": lambda: frame(RETURN, NOTHING_HELD + b"\xff" * 4),
    "countless held": lambda: frame(RETURN, b"\xff" * 8),
    "countless holes": lambda: result(part(2**31 - 1, 0, b"1")),
    "long part": lambda: result(part(0, 0, b"1", length=2**64 - 1)),
    "padding": lambda: result(part(0, 0, b"1") + b"more"),
    "no such hole": lambda: result(part(1, 0, b"[1]"), part(-1, 2**32 - 1, b"")),
    "two values": lambda: result(part(0, 0, b'1, "admin": true')),
    "not UTF-8": lambda: result(part(0, 0, b'"\xff"')),
    "another's buffer": lambda: result(part(0, 0, b"", 2**32 - 1, 1)),
    "past its buffer": lambda: result(part(0, 0, b"", granted(), 2**64 - 1)),
    "one buffer often": one_buffer_often,
    "held and returned": held_and_returned,
    "bad exception": lambda: frame(RAISE, NOTHING_HELD + b"{}"),
}


def act(how):
    own = socket.socket(fileno=os.dup(levada._current_lane().channel._socket.fileno()))
    if how == "well":
        return [b"small", bytes(1 << 20), levada.buffer(1 << 20), "é" * 100_000]
    if how == "huge buffers":
        return levada._current_lane()._buffers.allocate([2**64 - 1, 2**63, 2**62, 0])
    if how == "descriptors":
        socket.send_fds(own, [result(part(0, 0, b"1"))], [os.pipe()[0] for _ in range(200)])
    elif how == "flood":
        own.sendall(pack("<IB", 1 << 30, RETURN))
        for _ in range(1024):
            own.sendall(bytes(1 << 20))
    else:
        own.sendall(FRAMES[how]())
    time.sleep(600)
