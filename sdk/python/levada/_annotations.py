"""Finds the function behind a handler, and what its annotations ask for."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._rules import Rule

_STAR, _DOUBLE_STAR, _COROUTINE = 0x04, 0x08, 0x80
# Arguments of these types arrive as they were returned.
_PLAIN = (int, float, str, bool, list, dict, object)


def rule_for_arguments(handler: object) -> Rule | None:
    """None if every argument arrives as it was returned."""
    function = _function_of(handler, through_decorators=True)
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    has_rest = code.co_flags & _DOUBLE_STAR
    rest = code.co_varnames[len(named) + bool(code.co_flags & _STAR)] if has_rest else ""
    annotations = annotations_of(function)
    if all(
        any(annotations.get(name, object) is kind for kind in _PLAIN) for name in (*named, rest)
    ):
        return None
    from ._rules import Entries
    from ._signatures import Reading

    read = Reading(function.__globals__).rule
    return Entries(
        {name: read(annotations.get(name)) for name in named}, read(annotations.get(rest))
    )


def is_async(handler: object) -> bool:
    code = getattr(_function_of(handler, through_decorators=False), "__code__", None)
    return bool(code and code.co_flags & _COROUTINE)


def annotations_of(owner: Any) -> dict[str, Any]:
    """Those of a function or of a class itself. A name that is not defined stays as text."""
    try:
        if isinstance(owner, type) and sys.version_info < (3, 10):
            return dict(vars(owner).get("__annotations__", {}))
        return dict(getattr(owner, "__annotations__", {}))
    except Exception:
        # From Python 3.14, annotations are evaluated when they are first read.
        library = __import__("annotationlib")
        return dict(library.get_annotations(owner, format=library.Format.STRING))


def _function_of(handler: Any, *, through_decorators: bool) -> Any:
    """Looks through `functools.partial` and callable objects."""
    for _ in range(100):
        if through_decorators and hasattr(handler, "__wrapped__"):
            handler = handler.__wrapped__
        elif hasattr(handler, "__code__"):
            break
        elif hasattr(handler, "func"):
            handler = handler.func
        elif callable(handler):
            handler = handler.__call__
    return handler
