"""What a Python function may ask of Levada. Most functions need not import it."""

from __future__ import annotations

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._client import AsyncClient, AsyncRun, Client, Run, RunFailed
    from ._connection import RequestFailed
    from ._lane import Lane

__all__ = [
    "AsyncClient",
    "AsyncRun",
    "Cancelled",
    "Client",
    "Context",
    "RequestFailed",
    "Retry",
    "Run",
    "RunFailed",
    "buffer",
    "context",
]

_MAX_RETRY_SECONDS = 3600

# Gives the lane of the calling code's call. An instance replaces it.
_current_lane: Callable[[], Lane | None] = type(None)


class Cancelled(BaseException):
    """Interrupts a function whose call has timed out or is cancelled."""


class Retry(Exception):
    """Raise it to have the call made again after `after` seconds, using no attempt."""

    def __init__(self, after: float) -> None:
        # The text of a `Retry-After` header serves too.
        self.after = float(after)
        if not 0 <= self.after <= _MAX_RETRY_SECONDS:
            raise ValueError(f"levada.Retry takes 0 to {_MAX_RETRY_SECONDS} seconds, not {after}")
        super().__init__(self.after)

    def __str__(self) -> str:
        return f"it asked to be tried again after {self.after:g} s"


class Context:
    """The call that a function is serving."""

    __slots__ = ("_is_cancelled", "attempt", "call_id", "deadline", "node", "run_id", "step")

    run_id: str
    step: str
    attempt: int
    node: str
    deadline: float
    """When this attempt times out, on the scale of `time.time()`."""
    call_id: str
    """The same for every attempt at this call, so it serves as an idempotency key."""

    def __init__(
        self,
        *,
        run_id: str,
        step: str,
        attempt: int,
        node: str,
        deadline: float,
        call_id: str,
        cancelled: bool = False,
    ) -> None:
        self._is_cancelled: Callable[[], bool] = lambda: cancelled
        self.run_id = run_id
        self.step = step
        self.attempt = attempt
        self.node = node
        self.deadline = deadline
        self.call_id = call_id

    @property
    def cancelled(self) -> bool:
        """True once the call has timed out or is cancelled."""
        return self._is_cancelled()

    def __reduce__(self) -> tuple[Callable[[], Context], tuple[()]]:
        from functools import partial

        fields = {name: getattr(self, name) for name in self.__slots__[1:]}
        return partial(Context, cancelled=self.cancelled, **fields), ()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__slots__[1:])
        return f"Context({fields})"


def context() -> Context:
    """Describes the current call. Raises RuntimeError outside one."""
    lane = _current_lane()
    current = lane.context() if lane else None
    if current is None:
        raise RuntimeError(
            "levada.context() works only during a call from Levada, so pass it to any "
            "process or thread that you start yourself; "
            "in a test, patch it to return a levada.Context of your own"
        )
    return current


def buffer(n: int) -> memoryview:
    """Gives `n` writable bytes. Returned whole or as `[:length]`, they pass on with no copy.

    They start as zeros. Outside a call they are ordinary memory.
    """
    size = n.__index__() if hasattr(n, "__index__") else None
    if size is None:
        raise TypeError(f"levada.buffer() takes a whole number of bytes, not {n!r}")
    if not 0 <= size < 1 << 63:
        raise ValueError(f"levada.buffer() cannot give {size} bytes")
    lane = _current_lane()
    shared = lane.shared_buffer(size) if lane else None
    return memoryview(bytearray(size)) if shared is None else shared


def __getattr__(name: str) -> Any:
    """Imports the client only for those who use it."""
    if name not in __all__:
        raise AttributeError(f"module 'levada' has no attribute {name!r}")
    from . import _client

    return getattr(_client, name)
