"""Slots in shared memory for small calls and answers, as in docs/instance-protocol.md."""

from __future__ import annotations

import _thread
import os
from _struct import Struct
from fcntl import ioctl
from mmap import mmap
from os import sched_yield
from time import monotonic

from . import _process
from ._channel import BODY
from ._core import native
from ._patience import Patience

_SLOT_BYTES = 2048
_END = 65 * _SLOT_BYTES
_INSTANCE_SLEEPS, _AGENT_SLEEPS, _AGENT_CORE = 0, 64, 128
_POSTED, _TAKEN, _ANSWERED, _SKIPPED = range(1, 5)
_NOW, _PIPELINED, _WITHDRAWN, _ON_SOCKET = range(4)

# What follows a slot's state: the order, the time taken, the lease's end, and the frame's length.
_POSTING = Struct("<B4xdI")
_TOOK, _FRAME = 2, 14
_put_seconds = Struct("<f").pack_into
_FRAME_BYTES = _SLOT_BYTES - _FRAME
# Two that poll on one core each get half of it, even though they yield. So it leaves the agent's.
_YIELD_SECONDS = 0.002
_FIONREAD = 0x541B
_NOTHING = bytes(4)


class CallRing:
    def __init__(self, output: int, memory: int, doorbell_in: int, doorbell_out: int) -> None:
        self._memory = mmap(memory, _END)
        os.close(memory)
        self._output = output
        self._files = self._doorbell_in, self._doorbell_out = doorbell_in, doorbell_out
        self._slot = 0
        self._began = 0.0
        self._yields_at = 0.0
        self._is_paused = False
        """Calls that were pipelined are skipped, until one comes that was not."""
        self._patience = Patience()
        self._unread = bytearray(_NOTHING)
        # To take a lock is the one way that Python has to put a load after a store.
        fence = _thread.allocate_lock()
        self._enter_fence, self._leave_fence = fence.acquire, fence.release

    def close(self) -> None:
        for file in self._files:
            os.close(file)
        self._files = ()  # type: ignore[assignment]

    def take(self) -> bytes:
        """The next call's frame, or nothing if that comes by the socket."""
        memory = self._memory
        while True:
            slot = self._slot + _SLOT_BYTES
            self._slot = slot = slot if slot < _END else _SLOT_BYTES
            if memory[slot] != _POSTED:
                self._wait(slot)
            memory[slot] = _TAKEN
            self._began = now = monotonic()
            self._enter_fence()
            self._leave_fence()
            order, begin_by, length = _POSTING.unpack_from(memory, slot + 1)
            if now < begin_by and (order == _NOW or (order == _PIPELINED and not self._is_paused)):
                self._is_paused = False
                return memory[slot + _FRAME : slot + _FRAME + BODY + length]
            self._is_paused = order != _ON_SOCKET
            if order == _ON_SOCKET:
                return b""
            self._skip()

    def answer(self, frame: bytes) -> bool:
        """False if it must go by the socket. So it must if the agent has output to read first."""
        try:
            ioctl(self._output, _FIONREAD, self._unread)
        except OSError:  # The function has closed it.
            self._unread[0] = 1
        if self._unread != _NOTHING or len(frame) > _FRAME_BYTES:
            self._is_paused = True
            return False
        memory, slot = self._memory, self._slot
        memory[slot + _FRAME : slot + _FRAME + len(frame)] = frame
        _put_seconds(memory, slot + _TOOK, monotonic() - self._began)
        memory[slot] = _ANSWERED
        self._enter_fence()
        self._leave_fence()
        if memory[_AGENT_SLEEPS]:
            self._ring()
        return True

    def _skip(self) -> None:
        self._memory[self._slot] = _SKIPPED
        self._enter_fence()
        self._leave_fence()
        if self._memory[_AGENT_SLEEPS]:
            self._ring()

    def _ring(self) -> None:
        self._memory[_AGENT_SLEEPS] = 0
        try:
            os.write(self._doorbell_out, b"\0")
        except BrokenPipeError:
            _process.end_group()

    def _poll(self, slot: int, until: float) -> float:
        """The time at which the call was found, or polling was given up."""
        memory, now = self._memory, monotonic()
        while now < until and memory[slot] != _POSTED and not memory[_INSTANCE_SLEEPS]:
            sched_yield()
            now = monotonic()
        return now

    def _may_be_on(self, core: int) -> bool:
        return True

    def _wait(self, slot: int) -> None:
        memory, patience = self._memory, self._patience
        began = monotonic()
        if patience.window and began > patience.paused_until:
            if began > self._yields_at and self._may_be_on(memory[_AGENT_CORE]):
                self._yields_at = began + _YIELD_SECONDS
                _process.leave_core(memory[_AGENT_CORE])
            until = began + patience.window
            now = self._poll(slot, until)
            if now < until and memory[slot] == _POSTED:
                patience.was_quick = True
                return
            patience.note_spin(now - until, now)
        while memory[slot] != _POSTED:
            memory[_INSTANCE_SLEEPS] = 1
            self._enter_fence()
            self._leave_fence()
            if memory[slot] != _POSTED and not os.read(self._doorbell_in, 4096):
                _process.end_group()
        memory[_INSTANCE_SLEEPS] = 0
        patience.note_wait(monotonic() - began)


class NativeCallRing(CallRing):
    """The same, with the work of each call done by the native core."""

    def take(self) -> bytes:
        while True:
            slot = self._slot + _SLOT_BYTES
            self._slot = slot = slot if slot < _END else _SLOT_BYTES
            while (taken := native.take(self._memory, slot, not self._is_paused)) is None:
                self._wait(slot)
            if type(taken) is tuple:
                self._began, frame = taken
                self._is_paused = False
                return frame
            self._is_paused = taken != _ON_SOCKET
            if taken == _ON_SOCKET:
                return b""
            self._skip()

    def answer(self, frame: bytes) -> bool:
        agent_sleeps = native.answer(self._memory, self._slot, frame, self._began, self._output)
        if agent_sleeps is None:
            self._is_paused = True
            return False
        if agent_sleeps:
            self._ring()
        return True

    def _poll(self, slot: int, until: float) -> float:
        return native.poll(self._memory, slot, until)

    def _may_be_on(self, core: int) -> bool:
        return native.is_on(core)
