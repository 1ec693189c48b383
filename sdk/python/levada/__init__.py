"""What a Python function may ask of Levada. Most functions need not import it."""

from __future__ import annotations

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from ._instance import Instance

__all__ = ["Context", "buffer", "context"]

_running: Instance | None = None


class Context:
    """The call that a function is serving."""

    __slots__ = ("attempt", "call_id", "deadline", "node", "run_id", "step")

    run_id: str
    step: str
    attempt: int
    node: str
    deadline: float
    """When this attempt times out, on the scale of `time.time()`."""
    call_id: str
    """The same for every attempt at this call, so it serves as an idempotency key."""

    def __init__(
        self, *, run_id: str, step: str, attempt: int, node: str, deadline: float, call_id: str
    ) -> None:
        self.run_id = run_id
        self.step = step
        self.attempt = attempt
        self.node = node
        self.deadline = deadline
        self.call_id = call_id

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__slots__)
        return f"Context({fields})"


def context() -> Context:
    """Describes the current call. Raises RuntimeError outside one."""
    current = _running.context() if _running else None
    if current is None:
        raise RuntimeError(
            "levada.context() works only during a call from Levada; "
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
    shared = _running.shared_buffer(size) if _running else None
    return memoryview(bytearray(size)) if shared is None else shared
