"""Starts runs on a cluster, from any Python program."""

from __future__ import annotations

import asyncio
import io
import json
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import quote

from ._connection import Connection, RequestFailed
from ._flaws import make_plain
from ._parts import bytes_of
from ._pieces import Piece

__all__ = ["AsyncClient", "AsyncRun", "Client", "RequestFailed", "Run", "RunFailed"]

_T = TypeVar("_T")
_LONGEST_POLL_SECONDS = 30.0
# How long a wait goes on while the run's node cannot be reached.
_OUTAGE_SECONDS = 60.0


class RunFailed(Exception):
    """A run that failed or was cancelled. `error` has the fields of its record's `error`."""

    def __init__(self, run_id: str, error: dict[str, Any]) -> None:
        super().__init__(run_id, error)
        self.run_id, self.error = run_id, error
        self.kind, self.type, self.message, self.step = map(
            error.get, ("kind", "type", "message", "step")
        )

    def __str__(self) -> str:
        place = f" at step `{self.step}`" if self.step else ""
        trace = f"\n{self.error['trace'].rstrip()}" if self.error.get("trace") else ""
        return f"run {self.run_id} failed{place}: {self.type or self.kind}: {self.message}{trace}"


class Client:
    """Without `url` and `token`, it finds its cluster as the command line does."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._connection = Connection(url, token)

    def run(self, name: str, input: object = None, key: str | None = None) -> Any:
        """Gives the run's output, or raises `RunFailed`."""
        return self._start(name, input, key, f"?wait={_LONGEST_POLL_SECONDS}s").result()

    def start(self, name: str, input: object = None, key: str | None = None) -> Run:
        """With a `key`, a repeat gives the first run and starts no other."""
        return self._start(name, input, key, "")

    def _start(self, name: str, input: object, key: str | None, query: str) -> Run:
        path = f"/v1/workflows/{quote(name, safe='')}/runs{query}"
        record = json.loads(self._connection.request("POST", path, *_body(input, key)))
        return Run(self._connection, record)


class Run:
    def __init__(self, connection: Connection, record: dict[str, Any]) -> None:
        self.id: str = record["id"]
        self._connection = connection
        self._path = f"/v1/runs/{self.id}"
        self._record: dict[str, Any] | None = record

    def result(self, timeout: float | None = None) -> Any:
        """Waits for its output. After `timeout` seconds it raises TimeoutError; the run goes on."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (record := self._poll(deadline)):
            pass
        return self._output(record)

    def signal(self, name: str, payload: object = None, key: str | None = None) -> None:
        path = f"{self._path}/signals/{quote(name, safe='')}"
        self._connection.request("POST", path, *_body(payload, key))

    def cancel(self) -> None:
        self._connection.request("POST", f"{self._path}/cancel")

    def _poll(self, deadline: float) -> dict[str, Any] | None:
        """The ended run, or None after a while."""
        record, self._record = self._record, None
        if not (record and record["ended_at"]):
            seconds = min(max(deadline - time.monotonic(), 0.001), _LONGEST_POLL_SECONDS)
            record = json.loads(self._get(f"?wait={seconds:.3f}s", deadline))
        if record and record["ended_at"]:
            return record
        if time.monotonic() >= deadline:
            raise TimeoutError(f"run {self.id} has not ended yet")
        return None

    def _get(self, rest: str, deadline: float = float("inf")) -> bytes:
        deadline = min(deadline, time.monotonic() + _OUTAGE_SECONDS)
        while True:
            try:
                return self._connection.request("GET", self._path + rest)
            except (ConnectionError, RequestFailed) as error:
                if getattr(error, "status", 503) != 503 or time.monotonic() > deadline:
                    raise
            time.sleep(0.5)

    def _output(self, record: dict[str, Any]) -> Any:
        if record["error"]:
            raise RunFailed(self.id, record["error"])
        for pointer in record["blobs"]:
            holder: Any = record
            *way, last = [
                key.replace("~1", "/").replace("~0", "~") for key in f"output{pointer}".split("/")
            ]
            for key in way:
                holder = holder[int(key) if isinstance(holder, list) else key]
            place = int(last) if isinstance(holder, list) else last
            shown = holder[place]
            data = self._get(f"/blobs/{shown.pop('$blob')}")
            holder[place] = Piece(memoryview(data), shown).as_returned()
        return record["output"]


class AsyncClient:
    """`Client`, for coroutines."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._client = Client(url, token)

    async def run(self, name: str, input: object = None, key: str | None = None) -> Any:
        return await (await self.start(name, input, key)).result()

    async def start(self, name: str, input: object = None, key: str | None = None) -> AsyncRun:
        return AsyncRun(await _on_thread(lambda: self._client.start(name, input, key)))


class AsyncRun:
    def __init__(self, run: Run) -> None:
        self.id = run.id
        self._run = run

    async def result(self, timeout: float | None = None) -> Any:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (record := await _on_thread(lambda: self._run._poll(deadline))):
            pass
        ended = record
        return await _on_thread(lambda: self._run._output(ended))

    async def signal(self, name: str, payload: object = None, key: str | None = None) -> None:
        await _on_thread(lambda: self._run.signal(name, payload, key))

    async def cancel(self) -> None:
        await _on_thread(self._run.cancel)


async def _on_thread(work: Callable[[], _T]) -> _T:
    """Not on the loop's executor, whose few threads the waits for runs would fill."""
    future: Future[_T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _body(value: object, key: str | None) -> tuple[bytes, dict[str, str]]:
    """Bytes go as the whole body, or as the parts of a form."""
    headers = {} if key is None else {"Idempotency-Key": key}
    plain = make_plain({} if value is None else value, "cannot send input")
    if isinstance(plain, Piece):
        return _file(plain), {**headers, "Content-Type": "application/octet-stream"}
    files = []
    for key in list(plain) if isinstance(plain, dict) else ():
        entries: Any = plain
        if isinstance(item := entries[key], Piece):
            files.append((f"name={_quoted(key)}", item))
        elif isinstance(item, list) and item and all(map(_is_named_file, item)):
            if [it["name"] for it in item] != sorted(it["name"] for it in item):
                raise ValueError(f"cannot send input[{key!r}]: files must be sorted by name")
            name = _quoted(key)[:-1] + '[]"'
            files += [(f"name={name}; filename={_quoted(it['name'])}", it["data"]) for it in item]
        else:
            continue
        del entries[key]
    text = json.dumps(plain, default=_refuse).encode()
    if not files:
        return text, {**headers, "Content-Type": "application/json"}
    boundary, form = secrets.token_hex(16), []
    for names, data in [('name="input"', text), *((names, _file(it)) for names, it in files)]:
        head = f"--{boundary}\r\nContent-Disposition: form-data; {names}\r\n\r\n"
        form += [head.encode(), data, b"\r\n"]
    headers["Content-Type"] = f"multipart/form-data; boundary={boundary}"
    return b"".join([*form, f"--{boundary}--\r\n".encode()]), headers


def _is_named_file(item: object) -> bool:
    if not (isinstance(item, dict) and item.keys() == {"name", "data"}):
        return False
    return isinstance(item["name"], str) and isinstance(item["data"], Piece)


def _quoted(name: str) -> str:
    if not name.isprintable() or '"' in name or "\\" in name or name.endswith("[]"):
        raise ValueError(f"cannot send bytes under the name {name!r}")
    return f'"{name}"'


def _file(piece: Piece) -> bytes:
    """An array goes as a `.npy` file, and a table as an Arrow file. An annotation reads either."""
    if not (piece.format and "dtype" in piece.format):
        return bytes_of(piece.data)
    import numpy

    file = io.BytesIO()
    numpy.save(file, numpy.asarray(piece.as_returned()))
    return file.getvalue()


def _refuse(_: object) -> object:
    raise TypeError(
        "cannot send input: bytes, an array or a table may be all of it, or under one of its own "
        "keys, alone or in a list of {name, data}"
    )
