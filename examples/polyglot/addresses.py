def clean(text: bytes) -> bytes:
    """One address a line, in lower case."""
    words = text.decode("utf-8-sig").replace(",", " ").lower().split()
    return "".join(f"{word}\n" for word in words if "@" in word).encode()
