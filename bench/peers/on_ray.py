"""Times a workload on Ray: `sandbox.py on_ray.py compiled|tasks WORKLOAD WARM_UP_S MEASURE_S`.

Ray gets its best case: the graph is compiled beforehand, the client is the driver itself, and
no other graph's actors are alive to compete for the cores.
"""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy
import pandas
from numpy.typing import NDArray

import sandbox
from workloads import PAGE_BYTES, WORKLOADS, Stretch, Workload


def increment(x: int) -> int:
    return x + 1


def total(*terms: int) -> int:
    return sum(terms)


def fill(size: int, byte: int) -> NDArray[numpy.uint8]:
    return numpy.full(size, byte, numpy.uint8)


def sample(data: NDArray[numpy.uint8]) -> int:
    return int(data[::PAGE_BYTES].sum())


def make_table(rows: int, first: int) -> pandas.DataFrame:
    ids = numpy.arange(first, first + rows)
    return pandas.DataFrame({"id": ids, "price": ids * 0.5, "shop": ids % 7, "day": ids % 365})


def sum_ids(table: pandas.DataFrame) -> int:
    return int(table["id"].sum())


def compute(n: int) -> int:
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    return n


def make_records(count: int, first: int) -> list[dict[str, Any]]:
    ids = range(first, first + count)
    return [{"id": n, "name": f"user{n}", "score": n * 0.37, "tags": ["a", "b"]} for n in ids]


def keep_records(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [record for record in records if record["id"] % 10]


def count_records(records: list[dict[str, Any]]) -> int:
    return len(records) + int(records[0]["id"])


class Waiter:
    async def wait(self, n: int) -> int:
        await asyncio.sleep(0.25)
        return n


class Functions:
    """The same, written out so that an actor makes no extra call."""

    def increment(self, x: int) -> int:
        return x + 1

    def total(self, *terms: int) -> int:
        return sum(terms)

    def fill(self, size: int, byte: int) -> NDArray[numpy.uint8]:
        return numpy.full(size, byte, numpy.uint8)

    def sample(self, data: NDArray[numpy.uint8]) -> int:
        return int(data[::PAGE_BYTES].sum())


def wire(workload: Workload, step: Callable[..., Any], node: Any) -> Any:
    """`step` takes which of two processes should run it, a function's name and its arguments."""
    if workload.shape == "fan":
        return step(0, "total", *[step(number % 2, "increment", node) for number in range(32)])
    if workload.shape == "pass":
        return step(1, "sample", step(0, "fill", workload.size, node))
    if workload.shape == "table":
        return step(1, "sum_ids", step(0, "make_table", workload.size, node))
    if workload.shape == "records":
        made = step(0, "make_records", workload.size, node)
        return step(0, "count_records", step(1, "keep_records", made))
    if workload.shape == "compute":
        return [step(0, "compute", n) for n in range(workload.size)]
    for number in range(10):
        node = step(number % 2, "increment", node)
    return node


def as_tasks(ray: Any, workload: Workload) -> Callable[[int], Any]:
    if workload.shape == "waits":
        waiter = ray.remote(num_cpus=0, max_concurrency=1000)(Waiter).remote()
        return lambda _: [waiter.wait.remote(n) for n in range(workload.size)]
    functions: list[Callable[..., Any]] = [increment, total, fill, sample, make_table, sum_ids]
    functions += [compute, make_records, keep_records, count_records]
    tasks = {task.__name__: ray.remote(task) for task in functions}
    return lambda x: wire(workload, lambda _, name, *given: tasks[name].remote(*given), x)


def as_compiled_graph(ray: Any, workload: Workload) -> Any:
    actors = [ray.remote(num_cpus=0)(Functions).remote() for _ in range(2)]
    with ray.dag.InputNode() as source:
        sink = wire(
            workload, lambda at, name, *given: getattr(actors[at], name).bind(*given), source
        )
    return sink.experimental_compile(_max_inflight_executions=workload.in_flight).execute


def drive(start: Callable[[int], Any], get: Callable[[Any], int], stretch: Stretch) -> Stretch:
    flying: deque[tuple[int, float, Any]] = deque()
    while True:
        while len(flying) < stretch.workload.in_flight and stretch.wants_more():
            x = next(stretch.inputs)
            if stretch.workload.pause:
                time.sleep(stretch.workload.pause)
            flying.append((x, perf_counter(), start(x)))
        if not flying:
            return stretch
        x, sent, reference = flying.popleft()
        stretch.note(x, sent, get(reference))


def main() -> None:
    sandbox.require()
    # Imported late, so that none of Ray's code runs before the sandbox has been checked.
    import ray
    import ray.dag

    mode, name, warm_up, measure = sys.argv[1:]
    workload = WORKLOADS[name]
    ray.init(object_store_memory=2**31, include_dashboard=False, log_to_driver=False)
    start = {"compiled": as_compiled_graph, "tasks": as_tasks}[mode](ray, workload)
    get = ray.get if mode == "tasks" else lambda reference: reference.get()
    drive(start, get, Stretch(workload, float(warm_up)))
    drive(start, get, Stretch(workload, float(measure))).print_and_exit()


if __name__ == "__main__":
    main()
