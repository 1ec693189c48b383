"""The agent's side of docs/instance-protocol.md, with a real instance and real shared memory."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SDK = Path(__file__).resolve().parents[1]
INLINE_BYTES = 1024
LARGE = 16 * INLINE_BYTES
TIMEOUT_SECONDS = 30
CONTEXT = {"run_id": "r1", "step": "work", "attempt": 2, "deadline": 1.5e9, "call_id": "c1"}

INIT, MAP, FORGET, CALL, GRANTED, CONTROL = range(1, 7)
READY, ALLOC, RETURN, RAISE = range(16, 20)
PART = struct.Struct("<iIIQ")


@dataclass
class Packed:
    """A value that travels as a JSON part of its own."""

    value: object


@dataclass
class Formatted:
    """Bytes that are an array or a table."""

    data: bytes
    format: dict


class Raised(Exception):
    def __init__(self, report):
        super().__init__(report["trace"])
        self.types = report["types"]
        self.message = report["message"]
        self.trace = report["trace"]
        self.retry_after = report.get("retry_after")


def shared_memory():
    """Some builds of Python lack `os.memfd_create`."""
    return ctypes.CDLL(None).memfd_create(b"buffer", 1)


def frame(kind, body):
    return struct.pack("<IB", len(body), kind) + body


def numbers(values):
    return struct.pack(f"<{len(values)}I", *values)


class FakeAgent:
    def __init__(self, folder, handler, *, sdk=SDK, inline_bytes=INLINE_BYTES, launcher=()):
        self._home = tempfile.TemporaryDirectory()
        home = Path(self._home.name)
        self.tmp = home / "tmp"
        self.tmp.mkdir()
        self._log = home / "log"
        self.inline_bytes = inline_bytes
        self.has_memory = True
        self.memory = {}
        # What the latest call did.
        self.lent, self.granted, self.returned, self.held = [], [], [], []

        environment = {**os.environ, "LEVADA_SOCKET": str(home / "s"), "TMPDIR": str(self.tmp)}
        for masking in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"):
            environment.pop(masking, None)
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("ab") as log:
            listener.bind(str(home / "s"))
            listener.listen()
            listener.settimeout(TIMEOUT_SECONDS)
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-u", sdk / "boot.py"],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self.socket, _ = listener.accept()
        self.socket.settimeout(TIMEOUT_SECONDS)
        self._incoming = self.socket.makefile("rb")

        reader, writer = os.pipe()
        self.lifeline = os.fdopen(writer, "wb")
        init = {"protocol": 1, "handler": handler, "node": "n1", "inline_bytes": inline_bytes}
        init["abilities"] = ["control", "formats"]
        with self._log.open("ab") as log:
            descriptors = [reader, log.fileno()]
            socket.send_fds(self.socket, [frame(INIT, json.dumps(init).encode())], descriptors)
        os.close(reader)

    def close(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.hang_up()
        self.lifeline.close()
        self.wait()
        self._home.cleanup()

    def hang_up(self):
        self._incoming.close()
        self.socket.close()

    def wait(self):
        return self.process.wait(TIMEOUT_SECONDS)

    def output(self):
        return self._log.read_text("utf-8")

    def call(self, **arguments):
        self.socket.sendall(self.call_frame(arguments))
        return self.answer()

    def call_frame(self, arguments):
        self.lent, self.granted, self.returned = [], [], []
        context = json.dumps(CONTEXT).encode()
        parts = self._parts(arguments, 0)
        body = numbers([len(context)]) + context + numbers([len(parts)]) + b"".join(parts)
        return frame(CALL, body)

    def forget(self, buffers):
        self.socket.sendall(frame(FORGET, numbers(buffers)))

    def answer(self):
        """Waits for `Ready` or a call's end. Raises EOFError if the instance ends instead."""
        while True:
            header = self._incoming.read(5)
            if not header:
                raise EOFError(self.output())
            length, kind = struct.unpack("<IB", header)
            body = io.BytesIO(self._incoming.read(length))
            if kind == READY:
                self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    socket.send_fds(self.socket, [frame(CONTROL, b"")], [theirs.fileno()])
                return None
            if kind == ALLOC:
                sizes = struct.unpack(f"<{length // 8}Q", body.read())
                self._grant([size % (1 << 63) for size in sizes])
                continue
            (count,) = struct.unpack("<I", body.read(4))
            self.held = list(struct.unpack(f"<{count}I", body.read(4 * count)))
            if kind == RAISE:
                raise Raised(_strict_json(body.read()))
            assert kind == RETURN
            return self._value(body)

    def _grant(self, sizes):
        assert all(size > self.inline_bytes for size in sizes)
        buffers = [self._map(size, True) if self.has_memory else 0 for size in sizes]
        self.granted += filter(None, buffers)
        self.socket.sendall(frame(GRANTED, numbers(buffers)))

    def _map(self, size, writable):
        number, capacity = len(self.memory) + 1, size + mmap.PAGESIZE
        created = shared_memory()
        os.ftruncate(created, capacity)
        self.memory[number] = mmap.mmap(created, capacity)
        given = os.open(f"/proc/self/fd/{created}", os.O_RDWR if writable else os.O_RDONLY)
        body = struct.pack("<IQB", number, capacity, writable)
        socket.send_fds(self.socket, [frame(MAP, body)], [given])
        os.close(given)
        os.close(created)
        return number

    def _part(self, holes, offset, data):
        if len(data) <= self.inline_bytes:
            return PART.pack(holes, offset, 0, len(data)) + data
        number = self._map(len(data), False)
        self.memory[number][: len(data)] = data
        self.lent.append(number)
        return PART.pack(holes, offset, number, len(data))

    def _parts(self, value, offset):
        if isinstance(value, bytes):
            return [self._part(-1, offset, value)]
        if isinstance(value, Formatted):
            described = self._part(-2, offset, json.dumps(value.format).encode())
            return [described, self._part(-1, 0, value.data)]
        text, holes = bytearray(), []
        _write(value.value if isinstance(value, Packed) else value, text, holes)
        parts = [self._part(len(holes), offset, bytes(text))]
        for hole, filling in holes:
            parts += self._parts(filling, hole)
        return parts

    def _value(self, body):
        (count,) = struct.unpack("<I", body.read(4))
        (holes, _, text), *blobs = (self._read_part(body) for _ in range(count))
        for at in reversed([at for at, part in enumerate(blobs) if part[0] == -2]):
            (_, offset, described), (kind, _, data) = blobs[at : at + 2]
            blobs[at : at + 2] = [(kind, offset, Formatted(data, json.loads(described)))]
        assert holes == len(blobs)
        assert body.read() == b""
        for kind, offset, _ in reversed(blobs):
            assert (kind, text[offset : offset + 2]) == (-1, b'""')
            text = text[:offset] + b"Infinity" + text[offset + 2 :]
        fillings = [data for _, _, data in reversed(blobs)]
        return _strict_json(text, lambda _: fillings.pop())

    def _read_part(self, body):
        holes, offset, number, length = PART.unpack(body.read(PART.size))
        if number == 0:
            assert length <= self.inline_bytes or not self.has_memory
            return holes, offset, body.read(length)
        assert number in self.granted
        assert number not in self.held + self.returned
        self.returned.append(number)
        return holes, offset, self.memory[number][:length]


def _strict_json(text, fill=None):
    value = json.loads(text.decode(), parse_constant=fill)
    # Fails on a lone surrogate.
    json.dumps(value, ensure_ascii=False, default=id).encode()
    return value


def _write(value, text, holes):
    if isinstance(value, (bytes, Formatted, Packed)):
        holes.append((len(text), value))
        text += b'""'
    elif isinstance(value, (list, dict)):
        is_map = isinstance(value, dict)
        text += b"{" if is_map else b"["
        for index, item in enumerate(value):
            text += b"," if index else b""
            _write(item, text, holes)
            if is_map:
                text += b":"
                _write(value[item], text, holes)
        text += b"}" if is_map else b"]"
    else:
        text += json.dumps(value, ensure_ascii=False).encode()
