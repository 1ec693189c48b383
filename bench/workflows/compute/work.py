import time


def compute(n: int) -> int:
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    return n
