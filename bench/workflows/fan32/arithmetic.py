def increment(x: int) -> int:
    return x + 1


def total(terms: dict[str, int]) -> int:
    return sum(terms.values())
