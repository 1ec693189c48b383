"""The life of an instance: load the handler, then answer calls."""

from __future__ import annotations

import os
import sys

import levada

from . import _loader, _process
from ._channel import BODY, CONTROL, INIT, PROTOCOL, READY, RING, Channel, framed
from ._control import Control, OneAtATime
from ._core import native
from ._decode import parse_json
from ._lane import Function, Lane, describe
from ._long_values import LongValues
from ._ring import CallRing, NativeCallRing
from ._scratch import Scratch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_ABILITIES = b'{"abilities":["control","formats","lanes","ring"]}'


def main() -> NoReturn:
    try:
        _process.prepare()
        channel = Channel.connect(os.environ.pop("LEVADA_SOCKET"))
        kind, frame = channel.receive()
        init = parse_json(frame[BODY:]) if kind == INIT else {}
        if init.get("protocol") != PROTOCOL:
            raise SystemExit(f"levada: this SDK speaks only version {PROTOCOL} of the protocol")
        os.environ.update(init.get("secrets", {}))
        Instance(channel, init).serve()
    except SystemExit as request:
        _process.exit_now(request.code)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        _process.exit_now(1)


class Instance:
    def __init__(self, channel: Channel, init: dict[str, Any]) -> None:
        self._channel = channel
        self._init = init
        self._scratch = Scratch(os.environ["TMPDIR"])
        self._control = Control()
        self._lifeline, self._output = channel.descriptors
        channel.descriptors.clear()
        _process.die_with(self._lifeline)
        _process.print_to(self._output)
        self._ring: CallRing | None = None
        os.register_at_fork(before=_process.flush_output, after_in_child=self._disconnect)

    def serve(self) -> NoReturn:
        if self._init.get("calls_per_instance", 1) == 1:
            self._serve_one_at_a_time(self._load())
        from . import _sharing

        # What the handler's module keeps of the streams must already go by call.
        _sharing.prepare()
        _sharing.serve(self._channel, self._load(), self._control, self._scratch)

    def _load(self) -> Function:
        init, channel, pid = self._init, self._channel, os.getpid()
        try:
            handler = _loader.load(init["handler"])
            function = Function(
                handler, init["node"], init["inline_bytes"], self._control.cancelled
            )
        except BaseException as error:
            if isinstance(error, SystemExit) or os.getpid() != pid:
                raise
            report = describe(error)
            _process.flush_output()
            channel.send(report)
            raise SystemExit(1) from None
        if os.getpid() != pid:
            raise SystemExit
        self._scratch.keep_what_loading_made()
        _process.flush_output()
        if "abilities" not in init:
            channel.send(framed(READY, b""))
            return function
        channel.send(framed(READY, _ABILITIES))
        if channel.receive()[0] == CONTROL:
            self._control.open(channel.descriptors.pop(0))
        if "ring" in init["abilities"] and channel.receive()[0] == RING:
            kind = NativeCallRing if native else CallRing
            self._ring = kind(self._output, *channel.descriptors)
            channel.descriptors.clear()
        return function

    def _serve_one_at_a_time(self, function: Function) -> NoReturn:
        channel, ring, scratch = self._channel, self._ring, self._scratch
        long_values = LongValues()
        lane = Lane(channel, function, scratch.write, long_values)
        levada._current_lane = lambda: lane
        self._control.obey_for(OneAtATime(lane))
        flush_output, fchdir, tidy = _process.flush_output, os.fchdir, scratch.tidy
        answer_call, seal = lane.answer, lane.seal
        working_dir = os.open(".", os.O_PATH)
        while True:
            answer = seal(answer_call((ring and ring.take()) or lane.receive_call()))
            flush_output()
            if not (ring and ring.answer(answer)):
                channel.send(answer)
            del answer
            long_values.end_call()
            fchdir(working_dir)
            tidy()

    def _disconnect(self) -> None:
        """In a forked child, which would else keep the sockets open after a crash."""
        self._channel.close()
        self._control.close()
        if self._ring:
            self._ring.close()
        if self._lifeline >= 0:
            os.close(self._lifeline)
            os.close(self._output)
            self._lifeline = -1
