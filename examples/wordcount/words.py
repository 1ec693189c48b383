import re
from collections import Counter


def count(text: bytes) -> dict[str, int]:
    # The classic benchmark's definition, kept so that totals can be compared: case matters, and
    # the empty piece that a separator leaves at either end of a text counts as a word.
    return Counter(re.split(r"\W+", text.decode("utf-8-sig")))


def merge(counts: list[dict[str, int]], top: int) -> dict[str, object]:
    total: Counter[str] = Counter()
    for book in counts:
        total.update(book)
    words, distinct = sum(total.values()), len(total)
    del total[""]
    return {"words": words, "distinct": distinct, "top": dict(total.most_common(top))}
