import numpy

import levada

PAGE_BYTES = 4096


def fill(size: int, byte: int) -> memoryview:
    data = levada.buffer(size)
    numpy.frombuffer(data, numpy.uint8).fill(byte)
    return data


def sample(data: memoryview) -> int:
    return int(numpy.frombuffer(data, numpy.uint8)[::PAGE_BYTES].sum())
