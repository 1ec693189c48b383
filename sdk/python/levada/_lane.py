"""One socket to the agent, on which calls come one at a time."""

from __future__ import annotations

import _thread
import os
from _struct import Struct

import levada

from ._annotations import rule_for_arguments
from ._buffers import Buffers
from ._channel import (
    BODY,
    CALL,
    HEADER,
    INLINE,
    PART,
    RAISE,
    RETURN,
    U32,
    Channel,
    framed,
    pack_numbers,
)
from ._decode import Reader, parse_json
from ._encode import Encoder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from pathlib import Path
    from typing import Any

    from ._long_values import LongValues
    from ._parts import Part
    from ._rules import Rule

_CONTEXT = BODY + U32.size
_NOTHING_HELD = pack_numbers([])
# How a value of one inline part begins. Its length follows, and then its text.
_PLAIN_JSON = U32.pack(1) + PART.pack(0, 0, INLINE, 0)[:-8]
_PLAIN_JSON_START = U32.size + PART.size
_RETURN_START = Struct(f"{HEADER.format}4x{len(_PLAIN_JSON)}sQ")
_RETURN_BYTES = _RETURN_START.size - BODY
_FIELDS = ("run_id", "step", "attempt", "deadline", "call_id")


async def _sample() -> None: ...


# `types.CoroutineType`, without the import.
_coroutine = _sample()
_coroutine.close()
COROUTINE = type(_coroutine)


class Function:
    """The loaded handler, with what all its calls share."""

    def __init__(
        self, handler: Callable[..., Any], node: str, inline_bytes: int, cancelled: Container[int]
    ) -> None:
        self.handler = handler
        self.node = node
        self.inline_bytes = inline_bytes
        self.cancelled = cancelled
        """The serials of cancelled calls."""
        self.pid = os.getpid()
        self.rule: Rule | None = rule_for_arguments(handler)


def describe(error: BaseException, hint: str = "") -> bytes:
    """The `Raise` frame for an exception."""
    from . import _report

    return framed(RAISE, _NOTHING_HELD + _report.describe(error, hint))


class Lane:
    def __init__(
        self,
        channel: Channel,
        function: Function,
        to_file: Callable[[memoryview], Path],
        long_values: LongValues | None = None,
    ) -> None:
        self.channel = channel
        self.function = function
        self.frame: bytes | None = None
        """The frame of the call, while the handler runs."""
        self.task: Any = None
        """The call's task, while the handler's coroutine runs."""
        self.in_use = _thread.allocate_lock()
        """Held while one of the function's threads uses the socket."""
        self.held_for_call: list[object] = []
        """What its arguments need for as long as the call runs."""
        self._buffers = Buffers(channel, function.inline_bytes)
        self._encoder = Encoder()
        self._to_file = to_file
        self._long_values = long_values
        self._rule_for_json = (
            function.rule if function.rule and function.rule.changes_json else None
        )

    def receive_call(self) -> bytes:
        kind, frame = self.channel.receive()
        while kind != CALL:
            self._buffers.handle(kind, frame)
            kind, frame = self.channel.receive()
        return frame

    def serial(self, frame: bytes | None = None) -> int | None:
        """The number by which the agent knows a call, by default the running one."""
        frame = frame or self.frame
        return None if frame is None else _fields_of(frame).get("serial")

    def context(self) -> levada.Context | None:
        frame = self.frame
        if frame is None:
            return None
        fields, cancelled = _fields_of(frame), self.function.cancelled
        context = levada.Context(
            node=self.function.node, **{name: fields[name] for name in _FIELDS}
        )
        context._is_cancelled = lambda: fields.get("serial") in cancelled
        return context

    def shared_buffer(self, size: int) -> memoryview | None:
        if size <= self._buffers.inline_bytes or os.getpid() != self.function.pid:
            return None
        with self.in_use:
            return None if self.frame is None else self._buffers.writable_view(size)

    def answer(self, frame: bytes) -> bytes | list[Part]:
        """Runs a call. Gives what `seal` takes.

        Whatever has a view of a buffer, in arguments, result or exception, dies with this method.
        """
        try:
            arguments = None
            try:
                self.frame = frame
                arguments = self.arguments(frame)
                result = self.function.handler(**arguments)
                if type(result) is COROUTINE:
                    from ._coroutines import run

                    result = run(result, self)
            except TypeError as error:
                return self.failure(error, arguments)
            finally:
                self.frame = None
                if self.in_use.locked():
                    self.wait_until_free()
            return self.success(result)
        except BaseException as error:
            return self.failure(error)

    def wait_until_free(self) -> None:
        """A thread that the function left running may be in the middle of an `Alloc`."""
        if os.getpid() == self.function.pid:
            with self.in_use:
                pass

    def arguments(self, frame: bytes) -> Any:
        value = _CONTEXT + U32.unpack_from(frame, BODY)[0]
        is_json = frame.startswith(_PLAIN_JSON, value)
        rule = self._rule_for_json if is_json else self.function.rule
        if is_json:
            arguments = parse_json(frame, value + _PLAIN_JSON_START)
            if rule is None:
                return arguments
            has_pieces = False
        else:
            reader = Reader(frame, value + U32.size, self._buffers, as_pieces=rule is not None)
            long_values = self._long_values
            arguments = long_values.read(reader) if long_values else reader.read()[1]
            if rule is None:
                return arguments
            has_pieces = reader.has_pieces
        from ._rules import convert_arguments

        return convert_arguments(rule, arguments, self._to_file if has_pieces else None)

    def success(self, result: object) -> bytes | list[Part]:
        if os.getpid() != self.function.pid:  # A forked child has returned from the handler.
            raise SystemExit
        text, holes = self._encoder.encode(result)
        length = len(text)
        if not holes and length <= self._buffers.inline_bytes:
            return _RETURN_START.pack(_RETURN_BYTES + length, RETURN, _PLAIN_JSON, length) + text
        from ._parts import lay_out

        if self._long_values and self._encoder.was_plain and not holes:
            self._long_values.result = result
        return lay_out(text, holes, self._buffers)

    def failure(self, error: BaseException, arguments: Any = None) -> bytes:
        """With `arguments`, the error may be that they do not match the handler's parameters."""
        if isinstance(error, SystemExit) and self.may_exit():
            raise error
        if os.getpid() != self.function.pid:
            import traceback

            traceback.print_exception(type(error), error, error.__traceback__)
            raise SystemExit(1)
        if arguments is None:
            return describe(error)
        from ._report import argument_hint

        return describe(error, argument_hint(self.function.handler, arguments))

    def may_exit(self) -> bool:
        """Whether `sys.exit` in a call ends the process."""
        return True

    def seal(self, answer: bytes | list[Part]) -> bytes:
        """The frame that ends the call, with the buffers that the function still holds."""
        buffers = self._buffers
        if self.held_for_call:
            self.held_for_call.clear()
        if isinstance(answer, bytes):
            if not buffers.viewed:
                return answer
            held = pack_numbers(sorted(buffers.end_call()))
            return framed(HEADER.unpack_from(answer)[1], held + answer[BODY + len(_NOTHING_HELD) :])
        from ._parts import move_out_of, serialise

        viewed = buffers.end_call()
        move_out_of(viewed, answer, buffers)
        return framed(RETURN, b"".join([pack_numbers(sorted(viewed)), *serialise(answer)]))


def _fields_of(frame: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = parse_json(
        frame[_CONTEXT : _CONTEXT + U32.unpack_from(frame, BODY)[0]]
    )
    return fields
