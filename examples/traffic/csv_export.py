"""A CSV file with a header, as a CDN or a load balancer exports it."""

from __future__ import annotations

import csv
import io

from summary import Request, Tally, tally_requests

COLUMNS = ("url", "status", "bytes")


def split(data: bytes, rows: int) -> list[list[list[str]]]:
    """Chunks of records. A quoted field may span lines, so the file cannot be cut as text."""
    if rows < 1:
        raise ValueError("chunk_rows must be at least 1")
    reader = csv.reader(io.StringIO(data.decode("utf-8-sig", "replace"), newline=""))
    table = [[field.strip() for field in row] for row in reader if "".join(row).strip()]
    if not table:
        return []
    header = [name.lower() for name in table[0]]
    if not set(COLUMNS) <= set(header):
        raise ValueError(f"expected comma-separated columns {COLUMNS}, but the header is {header}")
    places = [header.index(name) for name in COLUMNS]
    records = [[row[place] for place in places if place < len(row)] for row in table[1:]]
    return [records[start : start + rows] for start in range(0, len(records), rows)]


def tally(chunk: list[list[str]]) -> Tally:
    return tally_requests(map(_parse, chunk))


def _parse(record: list[str]) -> Request | None:
    try:
        url, status, size = record
        return Request(url, int(status), int(size))
    except ValueError:
        return None
