"""Describes an exception for the agent."""

from __future__ import annotations

import builtins
import json
import os
import traceback
from collections.abc import Callable, Collection, Iterable
from types import FrameType

import levada

_MESSAGE_CHARACTERS = 4_000
_TRACE_CHARACTERS = 16_000
_SDK = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What stands between the SDK and the function's own first frame.
_GLUE = ("<frozen importlib", os.path.join(os.path.dirname(os.__file__), "asyncio", ""))


def describe(error: BaseException, hint: str = "") -> bytes:
    """The JSON of a `Raise`."""
    try:
        message = str(error)
    except Exception:
        message = "(the exception's __str__ failed)"
    try:
        trace = trace_of(error)
    except Exception:
        trace = f"{type(error).__name__}: {message}\n"
    report: dict[str, object] = {
        "types": [kind.__name__ for kind in type(error).__mro__ if kind is not object],
        "message": _bounded(message + hint, _MESSAGE_CHARACTERS),
        "trace": _bounded(trace, _TRACE_CHARACTERS),
    }
    if (after := _retry_after(error)) is not None:
        report["retry_after"] = after
    return json.dumps(report).encode()


def _retry_after(error: BaseException) -> float | None:
    """The longest wait that is asked for, if a task group raised nothing but `Retry`."""
    if isinstance(error, levada.Retry):
        return error.after
    group = vars(builtins).get("BaseExceptionGroup", ())
    waits = (
        list(map(_retry_after, getattr(error, "exceptions", ())))
        if isinstance(error, group)
        else []
    )
    return max(wait or 0 for wait in waits) if waits and None not in waits else None


def whereabouts(frame: FrameType | None) -> str:
    """A traceback of a thread that is running, from its innermost frame."""
    frames = [outer for outer, _ in traceback.walk_stack(frame)] if frame else []
    return whereabouts_of_frames(reversed(frames))


def whereabouts_of_frames(frames: Iterable[FrameType]) -> str:
    stack = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames)
    # The function's own frames follow those of the SDK that called it.
    start = next((at for at, frame in enumerate(stack) if _is_users(frame.filename)), len(stack))
    lines = traceback.StackSummary.from_list(stack[start:]).format()
    return _bounded("".join(["It was at (most recent call last):\n", *lines]), _TRACE_CHARACTERS)


def _is_users(path: str) -> bool:
    threading = os.path.join(os.path.dirname(os.__file__), "threading.py")
    return not path.startswith((_SDK, threading, *_GLUE))


def argument_hint(handler: Callable[..., object], given: Collection[str]) -> str:
    """Sets the step's arguments beside the handler's, if they do not match."""
    import inspect

    try:
        signature = inspect.signature(handler)
    except (TypeError, ValueError):
        return ""
    try:
        signature.bind(**dict.fromkeys(given))
    except TypeError:
        gives = ", ".join(given) or "nothing"
        takes = ", ".join(signature.parameters) or "nothing"
        return f" (the step's `with` gives {gives}; the function takes {takes})"
    return ""


def trace_of(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        link = pending.pop()
        frames = [frame for frame in link.stack if not frame.filename.startswith(_SDK)]
        while frames and frames[0].filename.startswith(_GLUE):
            del frames[0]
        link.stack[:] = frames
        related = (link.__cause__, link.__context__, *(getattr(link, "exceptions", None) or ()))
        pending += [other for other in related if other is not None]
    return "".join(summary.format())


def _bounded(text: str, most: int) -> str:
    """Returns valid Unicode, cut in the middle, since both ends of a trace matter.

    The agent looks for the mark of the cut, to hide a secret that crosses it.
    """
    if len(text) > most:
        text = f"{text[: most // 2]} [{len(text) - most} characters cut] {text[-most // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
