"""The life of an instance: load the handler, then answer calls one at a time."""

from __future__ import annotations

import _thread
import os
import sys
from _struct import Struct

import levada

from . import _loader, _process
from ._buffers import Buffers
from ._channel import (
    BODY,
    CALL,
    HEADER,
    INIT,
    INLINE,
    PART,
    PROTOCOL,
    RAISE,
    READY,
    RETURN,
    U32,
    Channel,
    framed,
    pack_numbers,
)
from ._decode import Reader, parse_json
from ._encode import encode
from ._ring import CallRing
from ._scratch import Scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from ._annotations import Shape
    from ._parts import Part

_CONTEXT = BODY + U32.size
_NOTHING_HELD = pack_numbers([])
# How a value of one inline part begins. Its length follows, and then its text.
_PLAIN_JSON = U32.pack(1) + PART.pack(0, 0, INLINE, 0)[:-8]
_PLAIN_JSON_START = U32.size + PART.size
_RETURN_START = Struct(f"{HEADER.format}4x{len(_PLAIN_JSON)}sQ")
_RETURN_BYTES = _RETURN_START.size - BODY


async def _sample() -> None: ...


# `types.CoroutineType`, without the import.
_coroutine = _sample()
_coroutine.close()
_COROUTINE = type(_coroutine)


def _holding(held: set[int], frame: bytes) -> bytes:
    _, kind = HEADER.unpack_from(frame)
    return framed(kind, pack_numbers(sorted(held)) + frame[BODY + len(_NOTHING_HELD) :])


def main() -> NoReturn:
    try:
        _process.prepare()
        channel = Channel(os.environ.pop("LEVADA_SOCKET"))
        kind, frame = channel.receive()
        init = parse_json(frame[BODY:]) if kind == INIT else {}
        if init.get("protocol") != PROTOCOL:
            raise SystemExit(f"levada: this SDK speaks only version {PROTOCOL} of the protocol")
        os.environ.update(init.get("secrets", {}))
        instance = levada._running = Instance(channel, init["node"], init["inline_bytes"])
        instance.serve(instance.load(init["handler"]))
    except SystemExit as request:
        _process.exit_now(request.code)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        _process.exit_now(1)


class Instance:
    def __init__(self, channel: Channel, node: str, inline_bytes: int) -> None:
        self._channel = channel
        self._node = node
        self._buffers = Buffers(channel, inline_bytes)
        self._scratch = Scratch(os.environ["TMPDIR"])
        self._pid = os.getpid()
        self._shape: Shape | None = None
        self._has_read_annotations = False
        self._call: bytes | None = None
        """The frame of the call, while the handler runs."""
        self._allocating = _thread.allocate_lock()
        """Any of the function's threads may use the socket, through `levada.buffer`."""
        self._lifeline, output, *ring = channel.descriptors
        channel.descriptors.clear()
        _process.die_with(self._lifeline)
        _process.print_to(output)
        self._ring = CallRing(output, *ring) if ring else None
        if not ring:
            os.close(output)
        os.register_at_fork(before=_process.flush_output, after_in_child=self._disconnect)

    def load(self, name: str) -> Callable[..., object]:
        try:
            handler = _loader.load(name)
        except SystemExit:
            raise
        except BaseException as error:
            report = self._describe(error)
            _process.flush_output()
            self._channel.send(report)
            raise SystemExit(1) from None
        if os.getpid() != self._pid:
            raise SystemExit
        _process.flush_output()
        self._channel.send(framed(READY, b""))
        return handler

    def serve(self, handler: Callable[..., object]) -> NoReturn:
        channel, buffers, ring = self._channel, self._buffers, self._ring
        flush_output, fchdir, empty_scratch = _process.flush_output, os.fchdir, self._scratch.empty
        working_dir = os.open(".", os.O_PATH)
        while True:
            frame = (ring and ring.take()) or self._receive_call()
            answer = self._answer(handler, frame)
            if not isinstance(answer, bytes):
                answer = self._finish_parts(answer)
            elif buffers.viewed:
                answer = _holding(buffers.end_call(), answer)
            flush_output()
            if not (ring and ring.answer(answer)):
                channel.send(answer)
            del frame, answer
            fchdir(working_dir)
            empty_scratch()

    def _receive_call(self) -> bytes:
        kind, frame = self._channel.receive()
        while kind != CALL:
            self._buffers.handle(kind, frame)
            kind, frame = self._channel.receive()
        return frame

    def context(self) -> levada.Context | None:
        frame = self._call
        if frame is None:
            return None
        (length,) = U32.unpack_from(frame, BODY)
        fields = parse_json(frame[_CONTEXT : _CONTEXT + length])
        fields["node"] = self._node
        return levada.Context(**{name: fields[name] for name in levada.Context.__slots__})

    def shared_buffer(self, size: int) -> memoryview | None:
        if size <= self._buffers.inline_bytes or os.getpid() != self._pid:
            return None
        with self._allocating:
            return None if self._call is None else self._buffers.writable_view(size)

    def _answer(self, handler: Callable[..., Any], frame: bytes) -> bytes | list[Part]:
        """A frame that holds no buffer, or the parts of a large result.

        Arguments, result and exception all die with this method, and their views with them.
        """
        try:
            value = _CONTEXT + U32.unpack_from(frame, BODY)[0]
            if frame.startswith(_PLAIN_JSON, value):
                arguments = parse_json(frame[value + _PLAIN_JSON_START :])
            else:
                arguments = self._read_parts(handler, frame, value)
            self._call = frame
            try:
                result = handler(**arguments)
                if type(result) is _COROUTINE:
                    from ._coroutines import run

                    result = run(result)
            except TypeError as error:
                return self._describe(error, handler, arguments)
            finally:
                self._call = None
                # A thread that the function left running may be in the middle of an `Alloc`.
                if self._allocating.locked() and os.getpid() == self._pid:
                    with self._allocating:
                        pass
            if os.getpid() != self._pid:  # A forked child has returned from the handler.
                raise SystemExit

            text, holes = encode(result)
            length = len(text)
            if not holes and length <= self._buffers.inline_bytes:
                return (
                    _RETURN_START.pack(_RETURN_BYTES + length, RETURN, _PLAIN_JSON, length) + text
                )
            from ._parts import lay_out

            return lay_out(text, holes, self._buffers)
        except SystemExit:
            raise
        except BaseException as error:
            return self._describe(error)

    def _read_parts(self, handler: object, frame: bytes, value: int) -> Any:
        from ._annotations import reshape, shape_of_arguments

        if not self._has_read_annotations:
            self._shape = shape_of_arguments(handler)
            self._has_read_annotations = True
        shape = self._shape if U32.unpack_from(frame, value)[0] > 1 else None
        _, arguments = Reader(frame, value + U32.size, self._buffers, shape is not None).read()
        return arguments if shape is None else reshape(arguments, shape, self._scratch.write)

    def _finish_parts(self, parts: list[Part]) -> bytes:
        from ._parts import move_out_of, serialise

        held = self._buffers.end_call()
        move_out_of(held, parts, self._buffers)
        return framed(RETURN, b"".join([pack_numbers(sorted(held)), *serialise(parts)]))

    def _describe(
        self,
        error: BaseException,
        handler: Callable[..., object] | None = None,
        arguments: Any = None,
    ) -> bytes:
        if os.getpid() != self._pid:
            import traceback

            traceback.print_exc()
            raise SystemExit(1)
        from ._report import argument_hint, describe

        hint = argument_hint(handler, arguments) if handler else ""
        return framed(RAISE, _NOTHING_HELD + describe(error, hint))

    def _disconnect(self) -> None:
        """In a forked child, which would else keep the socket open after a crash."""
        self._channel.close()
        if self._ring:
            self._ring.close()
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1
