"""Looks through memory for what an instance keeps from call to call. Each search is slow."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Collection, Iterator
from types import ModuleType


def own_modules() -> Iterator[ModuleType]:
    """The modules of the workflow's folder."""
    folder = os.environ.get("LEVADA_FOLDER", os.getcwd()) + os.sep
    for module in list(sys.modules.values()):
        # `getattr` could make a lazy module load.
        if type(module) is ModuleType and str(vars(module).get("__file__")).startswith(folder):
            yield module


def kept_by_modules(objects: Collection[object], opaque: tuple[type, ...]) -> set[int]:
    """The ids of the objects that some module refers to, by a way through nothing `opaque`."""
    wanted, seen = set(map(id, objects)), set[int]()
    opaque = (*opaque, ModuleType)
    # The workflow's own modules are few, and the likeliest.
    for modules in (own_modules(), list(sys.modules.values())):
        level = gc.get_referents(*modules) if wanted else []
        while level and not wanted <= seen:
            new = {id(item): item for item in filter(gc.is_tracked, level) if id(item) not in seen}
            seen.update(new)
            level = gc.get_referents(
                *(it for it in new.values() if not issubclass(type(it), opaque))
            )
    return wanted & seen


def paths_in_use(folders: tuple[str, ...]) -> list[str]:
    """Each text that names something in a folder: in memory, open files or children's commands."""
    path_class = getattr(sys.modules.get("pathlib"), "PurePath", ())
    level = gc.get_objects()
    texts = [str(item) for item in level if issubclass(type(item), path_class)]
    while level:
        referents = gc.get_referents(*level)
        texts += [item for item in referents if type(item) is str]
        # The collector lists no container that holds only strings and numbers.
        level = [it for it in referents if type(it) in (dict, tuple) and not gc.is_tracked(it)]
    texts += [*os.environ.values(), *_of_processes("self")]
    starts = [folder + os.sep for folder in folders]
    return [text for start in starts for text in texts if start in text]


def _of_processes(pid: str) -> Iterator[str]:
    for descriptor in _listing(f"/proc/{pid}/fd"):
        try:
            yield os.readlink(descriptor)
        except OSError:
            continue
    for thread in _listing(f"/proc/{pid}/task"):
        for child in _read(f"{thread}/children").split():
            yield from _read(f"/proc/{child}/cmdline").split("\0")
            yield from _of_processes(child)


def _listing(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
