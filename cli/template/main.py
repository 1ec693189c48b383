def greet(name: str) -> str:
    return f"Hello, {name}!"


def join(lines: list[str]) -> str:
    return " ".join(lines)
