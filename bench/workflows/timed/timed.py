"""A stand-in that adds a line with its own time to the file that TIMES names."""

import os
from time import perf_counter
from typing import Any

import stand_in

LOG = os.open(os.environ["TIMES"], os.O_WRONLY | os.O_APPEND)


def run(step: str, **given: Any) -> object:
    began = perf_counter()
    value = stand_in.run(**given)
    os.write(LOG, f"{step} {perf_counter() - began}\n".encode())
    return value
