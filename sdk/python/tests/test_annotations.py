import sys

import pytest
from fake_agent import LARGE, Packed

PRELUDE = """
import functools, pathlib, typing
from collections.abc import Mapping, Sequence
from pathlib import Path, Path as File
from typing import Annotated, Dict, List, Optional, TypedDict, Union

Views = list[memoryview]
Tree = Union[Path, List["Tree"]]

class Book(TypedDict):
    data: Path
    cover: bytes

def kinds(x):
    if isinstance(x, list):
        return [kinds(item) for item in x]
    if isinstance(x, dict):
        return {key: kinds(item) for key, item in x.items()}
    return type(x).__name__
"""
B = b"data"
CASES = [
    ("bytes", B, "bytes"),
    ("memoryview", B, "memoryview"),
    ("pathlib.Path", B, "PosixPath"),
    ("File", B, "PosixPath"),
    ("Path", "text", "str"),
    ("memoryview", [B], ["bytes"]),
    ("list", [B], ["bytes"]),
    ("Views", [B, B], ["memoryview"] * 2),
    ("list[Optional[Path]]", [None, B], ["NoneType", "PosixPath"]),
    ("typing.Optional[List['memoryview']]", Packed([B]), ["memoryview"]),
    ("Dict[str, list[Path]]", {"a": [B]}, {"a": ["PosixPath"]}),
    ("Mapping[str, Sequence[memoryview]]", {"a": [B]}, {"a": ["memoryview"]}),
    ("Annotated[Path, 'note']", B, "PosixPath"),
    ("Tree", B, "PosixPath"),
    ("list[Book]", [{"data": B, "cover": B}], [{"data": "PosixPath", "cover": "bytes"}]),
]


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_annotations_choose_how_bytes_arrive(start, header):
    parameters = ", ".join(f"a{index}: {case[0]}" for index, case in enumerate(CASES))
    agent = start(f"{header}{PRELUDE}\ndef run(plain, {parameters}): return kinds(locals().copy())")
    kinds = agent.call(plain=B, **{f"a{index}": case[1] for index, case in enumerate(CASES)})
    assert kinds == {"plain": "bytes", **{f"a{n}": case[2] for n, case in enumerate(CASES)}}


def test_annotations_need_not_be_resolvable(start):
    agent = start("""
        from __future__ import annotations
        def run(a: Path | None, b: list[pathlib.Path] | None, c: Absent[x.y], d: "not valid (",
                e: memoryview | None, f: 1 + f()):
            return [type(x).__name__ for x in (a, b[0], c, d, e, f)]
    """)
    kinds = agent.call(a=B, b=[B], c=B, d=B, e=B, f=B)
    assert kinds == ["PosixPath", "PosixPath", "bytes", "bytes", "memoryview", "bytes"]


@pytest.mark.parametrize(
    ("since", "source"),
    [
        ((3, 9), "def run(*_, **rest: memoryview): return kinds(rest['x'])"),
        ((3, 9), "def f(x: memoryview): ...\nrun = functools.wraps(f)(lambda **k: kinds(k['x']))"),
        ((3, 9), "def f(n, x: memoryview): return kinds(x)\nrun = functools.partial(f, 1)"),
        ((3, 9), "class F:\n def __call__(self, x: memoryview): return kinds(x)\nrun = F()"),
        ((3, 10), "def run(x: memoryview | None): return kinds(x)"),
        ((3, 12), "type View = memoryview\ndef run(x: View): return kinds(x)"),
    ],
)
def test_other_ways_to_ask_for_a_view(start, since, source):
    if sys.version_info < since:
        pytest.skip("this Python lacks the syntax")
    assert start(PRELUDE + source).call(x=B) == "memoryview"


def test_a_view_is_the_shared_memory_itself_and_read_only(start):
    agent = start(
        "def run(x: list[memoryview]): return [[v.readonly, len(v), str(type(v.obj))] for v in x]"
    )
    assert agent.call(x=[bytes(LARGE), B]) == [
        [True, LARGE, "<class 'mmap.mmap'>"],
        [True, 4, "<class 'bytes'>"],
    ]


def test_a_path_is_a_file_that_subprocesses_can_read(start):
    agent = start("""
        import pathlib, subprocess
        def run(files: list[pathlib.Path]):
            return str(files[0].parent), subprocess.check_output(["cat", *files]), files[1]
    """)
    assert agent.call(files=[bytes(LARGE), B]) == [str(agent.tmp), bytes(LARGE) + B, B]
    assert agent.held == []
