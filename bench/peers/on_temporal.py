"""Times a workload on Temporal: `sandbox.py on_temporal.py WORKLOAD WARM_UP_S MEASURE_S`.

Temporal gets its fastest mode: the development server in memory, local activities, no workflow
sandbox, and a worker in the client's process, which takes each run without polling.
"""

import asyncio
import shutil
import sys
import uuid
from collections.abc import Callable
from datetime import timedelta
from time import perf_counter
from typing import Any

from temporalio import activity, workflow
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import sandbox
from workloads import PAGE_BYTES, WORKLOADS, Stretch

QUEUE = "bench"


async def increment(x: int) -> int:
    return x + 1


async def total(terms: list[int]) -> int:
    return sum(terms)


async def fill(size: int, byte: int) -> bytes:
    return bytes([byte]) * size


async def sample(data: bytes) -> int:
    return sum(data[::PAGE_BYTES])


async def call(function: Callable[..., Any], *arguments: object) -> Any:
    return await workflow.execute_local_activity(
        function, args=arguments, start_to_close_timeout=timedelta(minutes=1)
    )


@workflow.defn
class Shapes:
    @workflow.run  # type: ignore[untyped-decorator]
    async def run(self, shape: str, size: int, x: int) -> Any:
        if shape == "fan":
            return await call(total, await asyncio.gather(*[call(increment, x) for _ in range(32)]))
        if shape == "pass":
            return await call(sample, await call(fill, size, x))
        for _ in range(10):
            x = await call(increment, x)
        return x


async def drive(client: Any, stretch: Stretch) -> Stretch:
    async def keep_running() -> None:
        while stretch.wants_more():
            x, sent = next(stretch.inputs), perf_counter()
            result = await client.execute_workflow(
                Shapes.run,
                args=[stretch.workload.shape, stretch.workload.size, x],
                id=str(uuid.uuid4()),
                task_queue=QUEUE,
                request_eager_start=True,
            )
            stretch.note(x, sent, result)

    await asyncio.gather(*[keep_running() for _ in range(stretch.workload.in_flight)])
    return stretch


async def main() -> None:
    sandbox.require()
    if not (program := shutil.which("temporal")):
        print("`temporal` is not installed", file=sys.stderr)
        sys.exit(sandbox.UNAVAILABLE)
    name, warm_up, measure = sys.argv[1:]
    server = await WorkflowEnvironment.start_local(
        dev_server_existing_path=program, dev_server_log_level="never"
    )
    async with Worker(
        server.client,
        task_queue=QUEUE,
        workflows=[Shapes],
        activities=[activity.defn(function) for function in (increment, total, fill, sample)],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        await drive(server.client, Stretch(WORKLOADS[name], float(warm_up)))
        (await drive(server.client, Stretch(WORKLOADS[name], float(measure)))).print_and_exit()


if __name__ == "__main__":
    asyncio.run(main())
