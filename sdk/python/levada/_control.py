"""The agent's orders about a running call. A signal announces each of them."""

from __future__ import annotations

import _socket
import fcntl
import os

import levada

from ._decode import parse_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from types import FrameType
    from typing import Protocol

    from ._lane import Lane

    class Calls(Protocol):
        """What the orders act on. `frame` is where the signal found the main thread."""

        def locate(self, serial: int, frame: FrameType | None) -> dict[str, object] | None: ...
        def cancel(self, serial: int) -> None: ...
        def interrupt(self, serial: int) -> None: ...

else:
    import _signal as signal

_REMEMBERED_CALLS = 20_000
_ORDER_BYTES = 256


class Control:
    def __init__(self) -> None:
        self.cancelled: dict[int, None] = {}
        """The serials of the latest calls that were cancelled, in order."""
        self._socket: _socket.socket | None = None

    def open(self, descriptor: int) -> None:
        self._socket = _socket.socket(fileno=descriptor)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def obey_for(self, calls: Calls) -> None:
        if self._socket is None:
            return
        # This signal is ignored by default, so it cannot end a subprocess.
        signal.signal(signal.SIGURG, lambda _, frame: self._obey(calls, frame))
        fcntl.fcntl(self._socket, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(self._socket, fcntl.F_SETOWN, os.getpid())
        self._socket.setblocking(False)
        fcntl.fcntl(self._socket, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        self._obey(calls, None)

    def _obey(self, calls: Calls, frame: FrameType | None) -> None:
        interruption = None
        while message := self._receive():
            order = parse_json(message)
            serial = order["serial"]
            if order["order"] == "locate":
                self._reply(serial, calls.locate(serial, frame))
            elif order["order"] == "cancel":
                self.cancelled[serial] = None
                if len(self.cancelled) > _REMEMBERED_CALLS:
                    del self.cancelled[next(iter(self.cancelled))]
                calls.cancel(serial)
            elif order["order"] == "interrupt":
                try:
                    calls.interrupt(serial)
                except BaseException as error:
                    # No signal would come again for the orders that follow.
                    interruption = error
        if interruption:
            raise interruption

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(_ORDER_BYTES) if self._socket else b""
        except OSError:
            return b""

    def _reply(self, serial: int, fields: dict[str, object] | None) -> None:
        import contextlib
        import json

        if fields and self._socket:
            # A reply only improves an error's text, so one that finds no room is dropped.
            with contextlib.suppress(OSError):
                self._socket.send(json.dumps({"serial": serial, **fields}).encode())


class OneAtATime:
    """The one call of an instance, which runs on the main thread."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    def locate(self, serial: int, frame: FrameType | None) -> dict[str, object] | None:
        if self._lane.serial() != serial:
            return None
        from ._report import whereabouts

        if self._lane.task is None:
            return {"trace": whereabouts(frame)}
        return {"trace": self._lane.task.whereabouts(frame)}

    def cancel(self, serial: int) -> None:
        if self._lane.task and self._lane.serial() == serial:
            self._lane.task.watch_loop()

    def interrupt(self, serial: int) -> None:
        if self._lane.serial() != serial:
            return
        if self._lane.task:
            self._lane.task.interrupt()
        else:
            raise levada.Cancelled
