"""Each function adds the time that it took to the `seconds` that it passes on."""

import functools
import json
import random
import re
import time
from collections import Counter
from typing import Any

VOCABULARY = 30_000


@functools.cache
def book(number: int) -> bytes:
    """70,000 words with the frequencies of a natural language."""
    words = [f"word{rank}" for rank in range(VOCABULARY)]
    weights = [1 / (rank + 1) for rank in range(VOCABULARY)]
    return " ".join(random.Random(number).choices(words, weights, k=70_000)).encode()


def load(number: int, words: int) -> dict[str, Any]:
    began = time.perf_counter()
    text = book(number) + b" more" * words
    return {"text": text, "seconds": time.perf_counter() - began}


def count(text: bytes, seconds: float) -> dict[str, Any]:
    began = time.perf_counter()
    counts = json.dumps(Counter(re.split(r"\W+", text.decode()))).encode()
    return {"counts": counts, "seconds": seconds + time.perf_counter() - began}


def merge(counts: list[dict[str, Any]]) -> tuple[int, float]:
    began = time.perf_counter()
    total: Counter[str] = Counter()
    for part in counts:
        total.update(json.loads(part["counts"]))
    words = sum(total.values())
    del total
    return words, sum(part["seconds"] for part in counts) + time.perf_counter() - began
