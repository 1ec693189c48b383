"""Runs FaaSFlow's functions unchanged. `faasflow.run_NAME` is the handler of NAME in faasflow.json.

A call's value is what it wrote. `put` has the keys that are small, bytes or read by the workflow,
and `packed` has the others as JSON in bytes, which only a function that fetches them has to parse.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

import levada

HERE = Path(__file__).resolve().parent
DECLARED = json.loads((HERE / "faasflow.json").read_bytes())
JSON = "application/json"
SMALL_BYTES = 4096


class Put(TypedDict, total=False):
    """Annotated so that bytes are copied only when they are fetched."""

    put: dict[str, memoryview]
    packed: dict[str, memoryview]


class Written(Put, total=False):
    after: list[Put | list[Put]]
    """In a block's value: the steps inside it."""


class Store:
    def __init__(
        self, declared: dict[str, Any], own: Mapping[str, Any], earlier: list[Written]
    ) -> None:
        self.workflow_name = DECLARED["workflow"]
        self.function_name = declared["name"]
        self.request_id = levada.context().run_id
        # Functions look for a key's origin both in `value` and beside it.
        self.input = {name: key | key.get("value", {}) for name, key in declared["input"].items()}
        self.output = declared["output"]
        self.runtime = declared["runtime"]
        self.keys = own
        self.written: dict[str, dict[str, Any]] = {"put": {}, "packed": {}}
        self._latest_first: list[Any] = [self.written, *reversed(earlier)]

    def fetch(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._fetch(name) for name in names}

    def put(
        self, values: Mapping[str, Any], content_types: Mapping[str, str] | None = None
    ) -> None:
        for name, value in values.items():
            key, (put, packed) = str(name), self.written.values()
            put.pop(key, None)
            packed.pop(key, None)
            if (content_types or {}).get(name, JSON) != JSON:
                put[key] = value.encode() if isinstance(value, str) else bytes(value)
                continue
            text = json.dumps(value)
            # Python's JSON has numbers that Levada's values lack.
            if key in DECLARED["exposed"] or (len(text) <= SMALL_BYTES and is_plain(value)):
                put[key] = json.loads(text)
            else:
                packed[key] = text.encode()

    def _fetch(self, name: str) -> Any:
        key = str(self.input.get(name, {}).get("parameter", name))
        if key in self.keys:
            return self.keys[key]
        for step in self._latest_first:
            if key in step.get("put", ()):
                value = step["put"][key]
                return bytes(value) if isinstance(value, memoryview) else value
            if key in step.get("packed", ()):
                return json.loads(bytes(step["packed"][key]))
        raise KeyError(f"{key!r} is not in the run's input, and no earlier function has put it")


def is_plain(value: object) -> bool:
    return (
        value is None
        or isinstance(value, (str, bool))
        or (type(value) is int and abs(value) < 2**63)
    )


def calls_in(steps: Iterable[Any]) -> Iterator[Written]:
    for step in steps:
        if isinstance(step, list):
            yield from calls_in(step)
        else:
            yield from calls_in(step.get("after", ()))
            yield step


def __getattr__(name: str) -> Callable[..., object]:
    if not name.startswith("run_"):
        raise AttributeError(name)
    return handler_of(DECLARED["functions"][name.removeprefix("run_")])


def handler_of(declared: dict[str, Any]) -> Callable[..., object]:
    folder = HERE / declared["folder"]
    code = compile((folder / "main.py").read_bytes(), folder / "main.py", "exec")
    sys.path.insert(0, str(folder))

    def call(
        input: Any,
        after: list[Written | list[Written]],
        items: Mapping[str, Any] | None = None,
        mapped: Mapping[str, Any] | None = None,
    ) -> object:
        given: Written = {"put": input if isinstance(input, dict) else {}}
        store = Store(declared, items or mapped or {}, [given, *calls_in(after)])
        # The older form builds its own store, from a module of that name.
        module = sys.modules["Store"] = types.ModuleType("Store")
        vars(module)["Store"] = lambda *_, **__: store
        enter_copy_of(folder, declared["copies"])
        names: dict[str, Any] = {"__name__": "main", "__file__": "main.py", "store": store}
        names.update(workflow=store.workflow_name, function=store.function_name)
        exec(code, names)
        older = [store.function_name, store.request_id, store.runtime, store.input, store.output]
        names["main"](*[*older, "DB", store.keys][: names["main"].__code__.co_argcount])
        return store.written

    return call


def enter_copy_of(folder: Path, copies: Mapping[str, str]) -> None:
    """The folder itself may be read-only, and is shared by all instances."""
    os.chdir(tempfile.mkdtemp())
    os.mkdir("work")
    for entry in folder.iterdir():
        if entry.name != "work":
            os.symlink(entry, entry.name)
    for at, source in copies.items():
        if not os.path.islink(Path(at).parts[0]):
            Path(at).parent.mkdir(parents=True, exist_ok=True)
            os.symlink(HERE / source, at)
