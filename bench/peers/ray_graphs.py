"""Times one workload on Ray Compiled Graphs. Start it through `ray_sandbox.py`.

Ray gets its best case: the graph is compiled beforehand, the client is the driver itself, and
no other graph's actors are alive to compete for the cores. The last line printed is JSON:
the seconds that each run took, and that all of them took together.
"""

import itertools
import json
import os
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy
from numpy.typing import NDArray

import ray_sandbox

PAGE_BYTES = 4096
FEWEST_RUNS = 20


class Functions:
    """The same code as in `bench/workflows`, as an actor's methods."""

    def increment(self, x: int) -> int:
        return x + 1

    def total(self, *terms: int) -> int:
        return sum(terms)

    def fill(self, size: int, byte: int) -> NDArray[numpy.uint8]:
        return numpy.full(size, byte, numpy.uint8)

    def sample(self, data: NDArray[numpy.uint8]) -> int:
        return int(data[::PAGE_BYTES].sum())


def chain(even: Any, odd: Any, node: Any) -> Any:
    for actor in [even, odd] * 5:
        node = actor.increment.bind(node)
    return node


def fan(even: Any, odd: Any, node: Any) -> Any:
    return even.total.bind(*[actor.increment.bind(node) for actor in [even, odd] * 16])


def hand_over(size: int, even: Any, odd: Any, node: Any) -> Any:
    return odd.sample.bind(even.fill.bind(size, node))


@dataclass(frozen=True)
class Workload:
    wire: Callable[[Any, Any, Any], Any]
    answer: Callable[[int], int]
    in_flight: int = 1


def passing(size: int) -> Workload:
    return Workload(partial(hand_over, size), lambda byte: byte * (size // PAGE_BYTES))


WORKLOADS = {
    "chain10": Workload(chain, lambda x: x + 10),
    "fan32": Workload(fan, lambda x: 32 * (x + 1)),
    "pass1m": passing(2**20),
    "pass64m": passing(2**26),
    "throughput": Workload(chain, lambda x: x + 10, in_flight=32),
}


def compile_graph(workload: Workload) -> Any:
    # Imported late, so that none of Ray's code runs before the sandbox has been checked.
    import ray
    from ray.dag import InputNode

    ray.init(object_store_memory=2**31, include_dashboard=False, log_to_driver=False)
    actor = ray.remote(num_cpus=0)(Functions)
    with InputNode() as source:
        sink = workload.wire(actor.remote(), actor.remote(), source)
    return sink.experimental_compile(_max_inflight_executions=workload.in_flight)


def drive(graph: Any, workload: Workload, seconds: float) -> dict[str, object]:
    """Keeps `in_flight` runs going for that long, and checks each result."""
    inputs = itertools.cycle(range(1, 256))
    flying: deque[tuple[int, float, Any]] = deque()
    latencies: list[float] = []
    opened = perf_counter()
    while True:
        more = len(latencies) < FEWEST_RUNS or perf_counter() - opened < seconds
        while more and len(flying) < workload.in_flight:
            x = next(inputs)
            flying.append((x, perf_counter(), graph.execute(x)))
        if not flying:
            return {"latencies": latencies, "elapsed": perf_counter() - opened}
        x, sent, reference = flying.popleft()
        result = reference.get()
        latencies.append(perf_counter() - sent)
        if result != workload.answer(x):
            raise ValueError(f"input {x} gave {result}, not {workload.answer(x)}")


def main() -> None:
    if not ray_sandbox.is_inside():
        sys.exit("refusing to start Ray outside its sandbox: run ray_sandbox.py")
    name, warm_up, measure = sys.argv[1:]
    workload = WORKLOADS[name]
    graph = compile_graph(workload)
    drive(graph, workload, float(warm_up))
    print(json.dumps(drive(graph, workload, float(measure))), flush=True)
    # A graph's teardown may never return, and leaving the namespace cleans up anyway.
    os._exit(0)


if __name__ == "__main__":
    main()
