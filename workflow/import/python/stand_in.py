"""Stands in for a task that has no code: it reads, sleeps and writes as much as the task did."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import levada

PAGE_BYTES = 4096


class Written(TypedDict, total=False):
    put: dict[str, memoryview]


def run(
    seconds: float,
    after: Sequence[Written | list[Written]] = (),
    reads: Sequence[str] = (),
    makes_up: Mapping[str, int] | None = None,
    writes: Mapping[str, int] | None = None,
    lists: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """`reads` come from the steps in `after`. Inputs in `makes_up` come from no step."""
    inputs = [data for key, data in written_by(after) if key in reads]
    inputs += [made_up(size) for size in (makes_up or {}).values()]
    for data in inputs:
        if isinstance(data, memoryview):
            bytes(data[::PAGE_BYTES])
    time.sleep(seconds)
    put: dict[str, object] = {key: made_up(size) for key, size in (writes or {}).items()}
    put.update((key, list(range(count))) for key, count in (lists or {}).items())
    return {"put": put}


def written_by(steps: Sequence[Written | list[Written]]) -> Iterator[tuple[str, object]]:
    for step in steps:
        for call in step if isinstance(step, list) else [step]:
            yield from call.get("put", {}).items()


def made_up(size: int) -> memoryview:
    data = levada.buffer(size)
    data[::PAGE_BYTES] = bytes(len(data[::PAGE_BYTES]))
    return data
