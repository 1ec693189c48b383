from typing import Any


def make_records(count: int, first: int) -> list[dict[str, Any]]:
    ids = range(first, first + count)
    return [{"id": n, "name": f"user{n}", "score": n * 0.37, "tags": ["a", "b"]} for n in ids]


def keep_records(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [record for record in records if record["id"] % 10]


def count_records(records: list[dict[str, Any]]) -> int:
    return len(records) + int(records[0]["id"])
