"""Each function adds the time that it took to the `seconds` that it passes on.

A hollow run has the same steps and does the same counting, but passes no books and no counts.
"""

from __future__ import annotations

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


def load(number: int, words: int, hollow: bool) -> dict[str, Any]:
    began = time.perf_counter()
    text = (b"" if hollow else book(number)) + b" more" * words
    omitted = number if hollow else None
    return {"text": text, "omitted": omitted, "seconds": time.perf_counter() - began}


def count(text: memoryview, omitted: int | None, seconds: float) -> dict[str, Any]:
    began = time.perf_counter()
    start = "" if omitted is None else book(omitted).decode()
    counter = Counter(re.split(r"\W+", start + str(text, "utf-8")))
    counts = json.dumps(counter).encode()
    if omitted is not None:
        counts = json.dumps({"all": sum(counter.values())}).encode()
    del counter, start
    return {"counts": counts, "seconds": seconds + time.perf_counter() - began}


def merge(counts: list[dict[str, Any]]) -> tuple[int, float]:
    began = time.perf_counter()
    total: Counter[str] = Counter()
    for part in counts:
        total.update(json.loads(part["counts"]))
    words = sum(total.values())
    del total
    return words, sum(part["seconds"] for part in counts) + time.perf_counter() - began
