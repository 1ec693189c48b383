"""The common and combined log formats of nginx and Apache."""

from __future__ import annotations

import re

from summary import Request, Tally, tally_requests

LINE = re.compile(r'\[[^]]+\] "[A-Z]+ (?P<url>\S+)[^"]*" (?P<status>\d{3}) (?P<size>\d+|-)')


def split(data: bytes, rows: int) -> list[bytes]:
    if rows < 1:
        raise ValueError("chunk_rows must be at least 1")
    lines = data.splitlines(keepends=True)
    return [b"".join(lines[start : start + rows]) for start in range(0, len(lines), rows)]


def tally(chunk: bytes) -> Tally:
    lines = (line.decode("utf-8-sig", "replace") for line in chunk.splitlines())
    return tally_requests(_parse(line) for line in lines if line.strip())


def _parse(line: str) -> Request | None:
    match = LINE.search(line)
    if not match:
        return None
    size = 0 if match["size"] == "-" else int(match["size"])
    return Request(match["url"], int(match["status"]), size)
