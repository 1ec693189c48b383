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
    INIT,
    INLINE,
    PART,
    PROTOCOL,
    RAISE,
    READY,
    RETURN,
    U32,
    Channel,
    pack_numbers,
)
from ._decode import Reader, parse_json
from ._encode import encode
from ._scratch import Scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from ._annotations import Shape
    from ._parts import Part

_CONTEXT = BODY + U32.size
# A value's count of parts, and its first part.
_VALUE_START = Struct("<I" + PART.format[1:])
_NOTHING_HELD = pack_numbers([])


async def _sample() -> None: ...


# `types.CoroutineType`, without the import.
_coroutine = _sample()
_coroutine.close()
_COROUTINE = type(_coroutine)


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
        self._lifeline = channel.descriptors.pop(0)
        _process.die_with(self._lifeline)
        _process.print_to(channel.descriptors.pop(0))
        os.register_at_fork(before=_process.flush_output, after_in_child=self._disconnect)

    def load(self, name: str) -> Callable[..., object]:
        try:
            handler = _loader.load(name)
        except SystemExit:
            raise
        except BaseException as error:
            report = self._describe(error)
            _process.flush_output()
            self._channel.send(RAISE, _NOTHING_HELD + report)
            raise SystemExit(1) from None
        if os.getpid() != self._pid:
            raise SystemExit
        _process.flush_output()
        self._channel.send(READY, b"")
        return handler

    def serve(self, handler: Callable[..., object]) -> NoReturn:
        channel, buffers = self._channel, self._buffers
        working_dir = os.open(".", os.O_PATH)
        while True:
            kind, frame = channel.receive()
            if kind != CALL:
                buffers.handle(kind, frame)
                continue
            kind, answer = self._answer(handler, frame)
            if not isinstance(answer, bytes):
                body = self._finish_parts(answer)
            elif buffers.viewed:
                body = pack_numbers(sorted(buffers.end_call())) + answer
            else:
                body = _NOTHING_HELD + answer
            _process.flush_output()
            channel.send(kind, body)
            del frame, answer, body
            os.fchdir(working_dir)
            self._scratch.empty()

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

    def _answer(self, handler: Callable[..., Any], frame: bytes) -> tuple[int, bytes | list[Part]]:
        """Arguments, result and exception all die with this method, and their views with them."""
        try:
            arguments = self._arguments(handler, frame)
            self._call = frame
            try:
                result = handler(**arguments)
                if type(result) is _COROUTINE:
                    from ._coroutines import run

                    result = run(result)
            except TypeError as error:
                return RAISE, self._describe(error, handler, arguments)
            finally:
                self._call = None
                # A thread that the function left running may be in the middle of an `Alloc`.
                if self._allocating.locked() and os.getpid() == self._pid:
                    with self._allocating:
                        pass
            if os.getpid() != self._pid:  # A forked child has returned from the handler.
                raise SystemExit

            text, holes = encode(result)
            if not holes and len(text) <= self._buffers.inline_bytes:
                return RETURN, _VALUE_START.pack(1, 0, 0, INLINE, len(text)) + text
            from ._parts import lay_out

            return RETURN, lay_out(text, holes, self._buffers)
        except SystemExit:
            raise
        except BaseException as error:
            return RAISE, self._describe(error)

    def _arguments(self, handler: object, frame: bytes) -> Any:
        value = _CONTEXT + U32.unpack_from(frame, BODY)[0]
        parts, _, _, number, _ = _VALUE_START.unpack_from(frame, value)
        if parts == 1 and number == INLINE:
            return parse_json(frame[value + _VALUE_START.size :])

        from ._annotations import reshape, shape_of_arguments

        if not self._has_read_annotations:
            self._shape = shape_of_arguments(handler)
            self._has_read_annotations = True
        shape = self._shape if parts > 1 else None
        _, arguments = Reader(frame, value + U32.size, self._buffers, shape is not None).read()
        return arguments if shape is None else reshape(arguments, shape, self._scratch.write)

    def _finish_parts(self, parts: list[Part]) -> bytes:
        from ._parts import move_out_of, serialise

        held = self._buffers.end_call()
        move_out_of(held, parts, self._buffers)
        return b"".join([pack_numbers(sorted(held)), *serialise(parts)])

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

        return describe(error, argument_hint(handler, arguments) if handler else "")

    def _disconnect(self) -> None:
        """In a forked child, which would else keep the socket open after a crash."""
        self._channel.close()
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1
