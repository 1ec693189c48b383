import time

SECONDS = 0.005


def increment(x: int) -> int:
    until = time.process_time() + SECONDS
    while time.process_time() < until:
        sum(range(2000))
    return x + 1
