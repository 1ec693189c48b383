"""What both parsers boil a chunk down to, and the report over all the chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypedDict


class Request(NamedTuple):
    url: str
    status: int
    size: int


class Tally(TypedDict):
    unreadable_rows: int
    bytes_sent: int
    statuses: dict[str, int]
    pages: dict[str, int]
    failing_pages: dict[str, int]


class File(TypedDict):
    name: str
    tallies: list[Tally] | None


def tally_requests(rows: Iterable[Request | None]) -> Tally:
    """None stands for a row that could not be read."""
    parsed = list(rows)
    requests = [request for request in parsed if request and 100 <= request.status < 600]
    return {
        "unreadable_rows": len(parsed) - len(requests),
        "bytes_sent": sum(request.size for request in requests),
        "statuses": Counter(f"{request.status // 100}xx" for request in requests),
        "pages": Counter(_page(request) for request in requests),
        "failing_pages": Counter(_page(request) for request in requests if request.status >= 400),
    }


def report(files: list[File], top: int) -> dict[str, object]:
    tallies = [tally for file in files for tally in file["tallies"] or []]
    statuses = _add_up(tally["statuses"] for tally in tallies)
    pages = _add_up(tally["pages"] for tally in tallies)
    failing_pages = _add_up(tally["failing_pages"] for tally in tallies)
    return {
        "requests": sum(statuses.values()),
        "bytes_sent": sum(tally["bytes_sent"] for tally in tallies),
        "statuses": dict(sorted(statuses.items())),
        "top_pages": dict(pages.most_common(top)),
        "failing_pages": dict(failing_pages.most_common(top)),
        "unreadable_rows": sum(tally["unreadable_rows"] for tally in tallies),
        "skipped_files": [file["name"] for file in files if file["tallies"] is None],
    }


def _page(request: Request) -> str:
    return request.url.partition("?")[0]


def _add_up(counts: Iterable[dict[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return total
