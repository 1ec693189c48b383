"""Many calls at once in one instance: each on a lane of its own, as a task or on a thread."""

from __future__ import annotations

import _socket
import contextlib
import contextvars
import fcntl
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import levada

from . import _printing, _process
from ._annotations import is_async
from ._channel import LANE, PRINT, Channel, framed
from ._control import Control
from ._lane import Function, Lane
from ._report import whereabouts
from ._scratch import Scratch

if TYPE_CHECKING:
    import asyncio

# Lanes keep above the descriptors that `select` can take, which the function may need.
_FIRST_LANE_DESCRIPTOR = 1024
_HEARTBEAT_SECONDS = 0.05
_BLOCKED_SECONDS = 0.15
_PRINT_BYTES = 64 << 10

# The lane of the running code's call, and that call's frame.
_call: contextvars.ContextVar[tuple[SharedLane, bytes] | None]
_call = contextvars.ContextVar("levada_call", default=None)


def _current_lane() -> SharedLane | None:
    """None in a task that has outlived its call, whose lane may serve another by now."""
    lane, frame = _call.get() or (None, None)
    return lane if lane and lane.frame is frame else None


def prepare() -> None:
    """Makes the context, printing and `tempfile` go by the calling code's call."""
    levada._current_lane = _current_lane
    _printing.redirect(lambda data: bool((lane := _current_lane()) and lane.print(data)))
    shared_folder = tempfile.gettempdir

    def gettempdir() -> str:
        lane = _current_lane()
        return lane.temporary_folder() if lane else shared_folder()

    tempfile.gettempdir = gettempdir
    submit_anywhere = ThreadPoolExecutor.submit

    def submit(pool: ThreadPoolExecutor, work: Any, /, *arguments: Any, **named: Any) -> Any:
        call = _call.get()
        # A subclass may send its work to another interpreter.
        if type(pool) is not ThreadPoolExecutor:
            return submit_anywhere(pool, work, *arguments, **named)

        def work_for_call() -> object:
            token = _call.set(call)
            try:
                return work(*arguments, **named)
            finally:
                _call.reset(token)

        return submit_anywhere(pool, work_for_call)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def serve(channel: Channel, function: Function, control: Control, scratch: Scratch) -> NoReturn:
    server = (_Tasks if is_async(function.handler) else _Threads)(channel, function, scratch)
    os.register_at_fork(after_in_child=server.disconnect)
    control.obey_for(server)
    server.run()


class SharedLane(Lane):
    def __init__(self, descriptor: int, function: Function, scratch: Scratch) -> None:
        with contextlib.suppress(OSError):
            low, descriptor = (
                descriptor,
                fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_LANE_DESCRIPTOR),
            )
            os.close(low)
        channel = Channel(_socket.socket(fileno=descriptor), may_spin=False)
        super().__init__(channel, function, self._write_argument)
        self.thread = 0
        self.timed_from = (0.0, 0.0)
        """When its call's timeout began, and how long the event loop had been blocked by then."""
        self._scratch = scratch
        self._folder: str | None = None
        self._unprinted = b""

    def may_exit(self) -> bool:
        return os.getpid() != self.function.pid

    def temporary_folder(self) -> str:
        self._folder = self._folder or self._scratch.make_call_folder()
        return self._folder

    def print(self, data: bytes) -> bool:
        """Sends each line once it has ended, or begins anew. False if that is not possible."""
        # A signal handler or a finaliser may print while its own thread has the socket.
        if os.getpid() != self.function.pid or not self.in_use.acquire(timeout=1):
            return False
        try:
            if self.frame is None:
                return False
            self._unprinted += data
            if b"\n" in data or b"\r" in data or len(self._unprinted) > _PRINT_BYTES:
                self._send_printed()
            return True
        finally:
            self.in_use.release()

    def end_call(self, answer: Any) -> None:
        self._send_printed()
        self.channel.send(self.seal(answer))
        folder, self._folder = self._folder, None
        if folder:
            self._scratch.tidy_call_folder(folder)

    def _send_printed(self) -> None:
        data, self._unprinted = self._unprinted, b""
        for start in range(0, len(data), _PRINT_BYTES):
            self.channel.send(framed(PRINT, data[start : start + _PRINT_BYTES]))

    def _write_argument(self, data: memoryview) -> Path:
        return self._scratch.write(data, self.temporary_folder())


class _Server:
    def __init__(self, channel: Channel, function: Function, scratch: Scratch) -> None:
        self._channel = channel
        self._function = function
        self._scratch = scratch
        self._lanes: list[SharedLane] = []
        self._running: dict[int | None, SharedLane] = {}
        """The lane of each call, by its serial."""
        self._count = 0
        self._counting = threading.Lock()

    def disconnect(self) -> None:
        for lane in self._lanes:
            lane.channel.close()

    def _accept(self) -> SharedLane:
        if self._channel.receive()[0] != LANE:
            raise SystemExit("levada: the agent sent a call outside any lane")
        lane = SharedLane(self._channel.descriptors.pop(0), self._function, self._scratch)
        self._lanes.append(lane)
        return lane

    def _begin(self, lane: SharedLane, frame: bytes) -> int | None:
        serial = lane.serial(frame)
        with self._counting:
            self._running[serial] = lane
            self._count += 1
        _call.set((lane, frame))
        return serial

    def _end(self, lane: SharedLane, serial: int | None) -> None:
        """What is in the shared `TMPDIR` itself may be any call's, so it goes after the last."""
        with self._counting:
            # After a `Retry`, the same call may have begun on another lane already.
            if self._running.get(serial) is lane:
                del self._running[serial]
            self._count -= 1
            if not self._count:
                self._scratch.tidy()

    def _lane_of(self, serial: int) -> SharedLane | None:
        lane = self._running.get(serial)
        return lane if lane and lane.serial() == serial else None

    def cancel(self, serial: int) -> None:
        lane = self._lane_of(serial)
        if lane and (task := lane.task):
            task.watch_loop()


class _Threads(_Server):
    def run(self) -> NoReturn:
        while True:
            threading.Thread(target=self._serve, args=[self._accept()], daemon=True).start()

    def _serve(self, lane: SharedLane) -> None:
        lane.thread = threading.get_ident()
        try:
            while True:
                # Each call starts with none of the context variables that an earlier one set.
                contextvars.copy_context().run(self._answer, lane, lane.receive_call())
        except BaseException as error:
            _process.exit_now(error.code if isinstance(error, SystemExit) else repr(error))

    def _answer(self, lane: SharedLane, frame: bytes) -> None:
        serial = self._begin(lane, frame)
        lane.end_call(lane.answer(frame))
        self._end(lane, serial)

    def locate(self, serial: int, frame: FrameType | None) -> dict[str, object] | None:
        lane = self._lane_of(serial)
        return {"trace": whereabouts(sys._current_frames().get(lane.thread))} if lane else None

    def interrupt(self, serial: int) -> None:
        """The exception comes when the thread next runs Python, so not during a blocking call."""
        import ctypes

        lane = self._lane_of(serial)
        if lane and (task := lane.task):
            task.interrupt()
        # With the lock held, the thread cannot leave `Lane.answer`, which catches the exception.
        elif lane and lane.in_use.acquire(timeout=1):
            if self._lane_of(serial):
                thread, kind = ctypes.c_ulong(lane.thread), ctypes.py_object(levada.Cancelled)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, kind)
            lane.in_use.release()


class _Tasks(_Server):
    def __init__(self, channel: Channel, function: Function, scratch: Scratch) -> None:
        from ._coroutines import CallTask, event_loop

        super().__init__(channel, function, scratch)
        self._loop, self._new_task = event_loop(), CallTask
        self._tasks: set[asyncio.Task[None]] = set()
        self._heartbeat_at: float | None = None
        self._blocked_seconds = 0.0

    def run(self) -> NoReturn:
        self._loop.add_reader(self._channel.fileno(), self._add_lanes)
        if self._channel.has_unread():
            self._add_lanes()
        while True:
            self._loop.run_forever()

    def _add_lanes(self) -> None:
        while True:
            lane = self._accept()
            self._loop.add_reader(lane.channel.fileno(), self._start, lane)
            if not self._channel.has_unread():
                return

    def _start(self, lane: SharedLane) -> None:
        # During the call, what comes on its lane is for whichever thread has asked for a buffer.
        self._loop.remove_reader(lane.channel.fileno())
        lane.timed_from = (time.monotonic(), self._blocked_seconds)
        task = self._loop.create_task(self._answer(lane, lane.receive_call()))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._heartbeat_at is None:
            self._beat()

    def _blocked_now(self) -> float:
        since = time.monotonic() - (self._heartbeat_at or time.monotonic())
        return since if since > _BLOCKED_SECONDS else 0

    def _beat(self) -> None:
        self._blocked_seconds += self._blocked_now()
        self._heartbeat_at = time.monotonic() if self._tasks else None
        if self._tasks:
            self._loop.call_later(_HEARTBEAT_SECONDS, self._beat)

    async def _answer(self, lane: SharedLane, frame: bytes) -> None:
        serial = self._begin(lane, frame)
        lane.end_call(await self._call(lane, frame))
        self._loop.add_reader(lane.channel.fileno(), self._start, lane)
        self._end(lane, serial)

    async def _call(self, lane: SharedLane, frame: bytes) -> object:
        """As `Lane.answer`, on a loop that is running."""
        try:
            arguments = None
            try:
                lane.frame = frame
                arguments = lane.arguments(frame)
                result = await self._new_task(lane).run(self._function.handler(**arguments))
            except TypeError as error:
                return lane.failure(error, arguments)
            finally:
                lane.frame = None
                lane.wait_until_free()
            return lane.success(result)
        except BaseException as error:
            return lane.failure(error)

    def locate(self, serial: int, frame: FrameType | None) -> dict[str, object] | None:
        lane = self._lane_of(serial)
        if not (lane and lane.task):
            return {"held_up": True} if self._blocked_now() else None
        now, blocked = time.monotonic(), self._blocked_seconds + self._blocked_now()
        began, blocked_before = lane.timed_from
        has_lost_time = self._blocked_now() or blocked - blocked_before > (now - began) / 4
        if has_lost_time and len(self._lanes) > 1 and not lane.task.is_running():
            lane.timed_from = (now, blocked)
            return {"held_up": True}
        return {"trace": lane.task.whereabouts(frame)}

    def interrupt(self, serial: int) -> None:
        lane = self._lane_of(serial)
        if lane and lane.task:
            lane.task.interrupt()
