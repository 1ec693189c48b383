import numpy
from numpy.typing import NDArray

PAGE_BYTES = 4096


def fill(size: int, byte: int) -> NDArray[numpy.uint8]:
    return numpy.full(size, byte, numpy.uint8)


def sample(data: memoryview) -> int:
    return int(numpy.frombuffer(data, numpy.uint8)[::PAGE_BYTES].sum())
