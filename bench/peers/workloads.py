"""What each workload must answer, and the timings of one stretch of it."""

import itertools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import NoReturn

PAGE_BYTES = 4096
FEWEST_RUNS = 5


@dataclass(frozen=True)
class Workload:
    shape: str
    answer: Callable[[int], object]
    size: int = 0
    in_flight: int = 1
    pause: float = 0
    """The seconds between an answer and the next run."""


def passing(size: int) -> Workload:
    return Workload("pass", lambda byte: byte * (size // PAGE_BYTES), size)


WORKLOADS = {
    "chain10": Workload("chain", lambda x: x + 10),
    "seldom": Workload("chain", lambda x: x + 10, pause=0.05),
    "fan32": Workload("fan", lambda x: 32 * (x + 1)),
    "pass1m": passing(2**20),
    "pass64m": passing(2**26),
    "waits": Workload("waits", lambda _: list(range(2000)), 2000),
    "compute": Workload("compute", lambda _: list(range(400)), 400),
    "records": Workload("records", lambda first: 90_000 + first + (first % 10 == 0), 100_000),
    "table": Workload("table", lambda first: 2**21 * first + 2**20 * (2**21 - 1), 2**21),
    "throughput": Workload("chain", lambda x: x + 10, in_flight=32),
}


class Stretch:
    def __init__(self, workload: Workload, seconds: float) -> None:
        self.workload = workload
        self.inputs = itertools.cycle(range(1, 256))
        self.latencies: list[float] = []
        self.opened = perf_counter()
        self.closes = self.opened + seconds

    def wants_more(self) -> bool:
        return len(self.latencies) < FEWEST_RUNS or perf_counter() < self.closes

    def note(self, x: int, sent: float, result: object) -> None:
        self.latencies.append(perf_counter() - sent)
        if result != self.workload.answer(x):
            raise ValueError(f"input {x} gave {result}, not {self.workload.answer(x)}")

    def print_and_exit(self) -> NoReturn:
        """As JSON: the seconds that each run took, and that all of them took together."""
        timings = {"latencies": self.latencies, "elapsed": perf_counter() - self.opened}
        print(json.dumps(timings), flush=True)
        # A peer's teardown may never return, and leaving the namespace cleans up anyway.
        os._exit(0)
