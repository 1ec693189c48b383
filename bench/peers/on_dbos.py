"""Times a chain on DBOS: `sandbox.py on_dbos.py WORKLOAD WARM_UP_S MEASURE_S`.

`DATABASE_URL` names the server's Unix socket, which is all that the sandbox can reach. The steps
run in the client's own process, on one thread for each run in flight.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from dbos import DBOS

import sandbox
from workloads import WORKLOADS, Stretch


@DBOS.step()  # type: ignore[untyped-decorator]
def increment(x: int) -> int:
    return x + 1


@DBOS.workflow()  # type: ignore[untyped-decorator]
def chain(x: int) -> int:
    for _ in range(10):
        x = increment(x)
    return x


def drive(stretch: Stretch) -> Stretch:
    def keep_running() -> None:
        while stretch.wants_more():
            x, sent = next(stretch.inputs), perf_counter()
            stretch.note(x, sent, chain(x))

    threads = stretch.workload.in_flight
    with ThreadPoolExecutor(threads) as pool:
        for client in [pool.submit(keep_running) for _ in range(threads)]:
            client.result()
    return stretch


def main() -> None:
    sandbox.require()
    name, warm_up, measure = sys.argv[1:]
    url = os.environ["DATABASE_URL"]
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    drive(Stretch(WORKLOADS[name], float(warm_up)))
    drive(Stretch(WORKLOADS[name], float(measure))).print_and_exit()


if __name__ == "__main__":
    main()
