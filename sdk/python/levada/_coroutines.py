"""The one event loop that all calls of an `async def` handler share."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Coroutine


def _find_loop() -> asyncio.AbstractEventLoop:
    """Prefers the thread's loop: what the handler's module made at import may be bound to it."""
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


_loop = _find_loop()


def run(coroutine: Coroutine[object, object, object]) -> object:
    return _loop.run_until_complete(coroutine)
