def increment(x: int) -> int:
    return x + 1
