"""Calls of an `async def` handler. They share one event loop, and each ends its own tasks."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import types
import warnings
import weakref
from collections.abc import Awaitable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from ._references import kept_by_modules
from ._report import whereabouts, whereabouts_of_frames

if TYPE_CHECKING:
    from ._lane import Lane

# How long the tasks that a call leaves behind get to end, once they are cancelled.
_LEFTOVER_SECONDS = 1.0
# A task that only these refer to is merely scheduled or awaited, and nobody keeps it.
_MACHINERY = (
    asyncio.AbstractEventLoop,
    asyncio.Future,
    asyncio.Handle,
    contextvars.Context,
    types.CoroutineType,
    types.FrameType,
    types.TracebackType,
)

_owner: contextvars.ContextVar[CallTask | None] = contextvars.ContextVar("levada", default=None)
_of_thread = threading.local()


def event_loop() -> asyncio.AbstractEventLoop:
    """This thread's loop. What the handler's module made at import may be bound to it."""
    loop: asyncio.AbstractEventLoop | None = getattr(_of_thread, "loop", None)
    if loop is None or loop.is_closed():
        loop = _of_thread.loop = _find_loop()
        _note_new_tasks(loop)
    return loop


def _find_loop() -> asyncio.AbstractEventLoop:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            loop = asyncio.get_event_loop()
        if not loop.is_closed():
            return loop
    except RuntimeError:
        pass
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _note_new_tasks(loop: asyncio.AbstractEventLoop) -> None:
    make: Any = loop.get_task_factory()

    def factory(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        task = (
            make(loop, coroutine, **options)
            if make
            else asyncio.Task(coroutine, loop=loop, **options)
        )
        if owner := _owner.get():
            owner.adopt(task, asyncio.current_task(loop))
        return task

    loop.set_task_factory(factory)


def run(coroutine: Coroutine[object, object, object], lane: Lane) -> object:
    """Runs the loop for one call."""
    return event_loop().run_until_complete(CallTask(lane).run(coroutine))


class CallTask:
    """The task that awaits a handler's coroutine, with the tasks that begin meanwhile."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._task: asyncio.Task[Any] | None = None
        self._parents: weakref.WeakKeyDictionary[Any, Any] | None = None
        self._has_loop_turned = False

    async def run(self, coroutine: Awaitable[object]) -> object:
        self._task, self._lane.task = asyncio.current_task(), self
        _owner.set(self)
        try:
            return await coroutine
        finally:
            try:
                self._task = None
                if self._parents:
                    await self._end_leftovers(self._parents)
            finally:
                self._parents = self._lane.task = None

    def adopt(self, task: asyncio.Task[Any], parent: asyncio.Task[Any] | None) -> None:
        if self._task is not None:
            self._parents = self._parents or weakref.WeakKeyDictionary()
            self._parents[task] = parent and weakref.ref(parent)

    def is_running(self) -> bool:
        """Whether the loop is in the middle of one of this call's tasks."""
        current = self._task and asyncio.current_task(self._task.get_loop())
        return current is not None and (current is self._task or current in (self._parents or ()))

    def whereabouts(self, frame: types.FrameType | None) -> str:
        if self.is_running() or self._task is None:
            return whereabouts(frame)
        return whereabouts_of_frames(_awaiting(self._task.get_coro()))

    def watch_loop(self) -> None:
        """Finds out, by the time of `interrupt`, whether something blocks the loop."""
        if self._task:
            self._task.get_loop().call_soon_threadsafe(setattr, self, "_has_loop_turned", True)

    def interrupt(self) -> None:
        """Cancels the task. If that blocks the loop, raises in the caller, a signal handler."""
        if self._task is None:
            return
        self._task.get_loop().call_soon_threadsafe(self._cancel)
        is_own_thread = self._task.get_loop() is getattr(_of_thread, "loop", None)
        if is_own_thread and not self._has_loop_turned and self.is_running():
            raise asyncio.CancelledError

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _end_leftovers(self, parents: weakref.WeakKeyDictionary[Any, Any]) -> None:
        """Spares each task that a module keeps, and those that such a task began."""
        left = [task for task in list(parents) if not task.done()]
        kept = kept_by_modules([task for task in left if not _is_gathered(task)], _MACHINERY)

        def is_kept(task: Any) -> bool:
            while task is not None and id(task) not in kept:
                parent = parents.get(task)
                task = parent and parent()
            return task is not None

        if doomed := [task for task in left if not is_kept(task)]:
            for task in doomed:
                task.cancel()
            await asyncio.wait(doomed, timeout=_LEFTOVER_SECONDS)


def _is_gathered(task: Any) -> bool:
    """Most leftovers are those of a failed `gather`, and need no search through memory."""
    callbacks = getattr(task, "_callbacks", None) or ()
    return any(getattr(call, "__qualname__", "").startswith("gather.") for call, _ in callbacks)


def _awaiting(coroutine: Any) -> Iterator[types.FrameType]:
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
