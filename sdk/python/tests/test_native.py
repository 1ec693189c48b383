"""The native core and pure Python give the same bytes, values and errors."""

import collections
import dataclasses
import datetime
import enum
import gc
import json
import math
import os
import random
import struct
import sys
import tracemalloc

import pytest

from levada import _decode, _encode
from levada._pieces import Piece

SEEDS = [int(os.environ["SEED"])] if "SEED" in os.environ else range(3000)
CHARACTERS = 'ab "\\/\n\r\t\b\f\0\x1f\x7f\xe9\u20ac\u2028\U0001f600'
INTEGERS = [0, -1, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]
FLOATS = [0.0, -0.0, 1e-4, 1e-5, 1e15, 1e16, 5e-324, 1.7976931348623157e308, 2**49 + 0.125]


class Size(enum.IntEnum):
    SMALL = 1


class Colour(str, enum.Enum):
    RED = "red"


class Weight(float):
    def __repr__(self):
        return "heavy"


@dataclasses.dataclass
class Box:
    content: object


Pair = collections.namedtuple("Pair", "first second")
OTHERS = [Size.SMALL, Colour.RED, Weight(2.5), datetime.date(2030, 1, 31), {3, 1}, b"", b"\0bytes"]
FLAWS = [2**64, -(2**63) - 1, math.nan, -math.inf, "\udc00", "a\ud800", object(), {1: 0, "1": 0}]


def any_float(rng):
    if rng.random() < 0.3:
        return struct.unpack("d", rng.randbytes(8))[0]
    # Few bits after the point make the ties that printers round differently.
    return rng.randrange(-(2**53), 2**53) / 2 ** rng.randrange(70)


def any_text(rng):
    parts = [rng.choice([rng.choice(CHARACTERS), "x" * rng.randrange(40)]) for _ in range(4)]
    return "".join(parts[: rng.randrange(5)])


def any_value(rng, depth, odd):
    if odd and rng.random() < 0.2:
        return rng.choice(odd)
    if depth == 0 or rng.random() < 0.3:
        number = rng.choice([any_float(rng), round(rng.random() * 1000, 2), *FLOATS])
        plain = [None, True, False, rng.choice(INTEGERS), rng.randrange(-999, 999), any_text(rng)]
        return rng.choice([*plain, number if math.isfinite(number) else 0.5])
    items = [any_value(rng, depth - 1, odd) for _ in range(rng.randrange(6))]
    shapes = [list, tuple, lambda items: {any_text(rng): item for item in items}]
    shapes.append(lambda items: dict(enumerate(items, -2)))
    if odd:
        shapes += [Box, lambda items: Pair(items, 0)]
        shapes.append(lambda items: collections.OrderedDict(zip("zyx", items)))
        shapes.append(lambda items: dict(zip(rng.sample([None, 1.5, True, "k", 7], 2), items)))
    return rng.choice(shapes)(items)


def outcome(work):
    try:
        return repr(work())
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.fixture
def both(native, monkeypatch):
    """Checks that some work has the same outcome with the core and without."""

    def both(work, why):
        outcomes = []
        for core in (native, None):
            monkeypatch.setattr(_encode, "native", core)
            monkeypatch.setattr(_decode, "native", core)
            outcomes.append(outcome(work))
        assert outcomes[0] == outcomes[1], why

    return both


def encode(value):
    text, holes = _encode.Encoder().encode(value)
    return text, [(offset, bytes(piece.data)) for offset, piece in holes]


def test_the_core_itself_writes_and_reads_all_plain_values_as_json_does(native):
    for seed in SEEDS:
        value = any_value(random.Random(seed), 4, [])
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
        assert native.encode(value, None, Piece) == (text, None), f"SEED={seed}"
        for spelled in (text, json.dumps(value, indent=1).encode()):
            assert repr(native.decode(spelled, 0, ())) == repr(json.loads(text)), f"SEED={seed}"


def test_the_core_itself_writes_floats_as_python_does(native):
    rng = random.Random(0)
    floats = [number for _ in range(100_000) if math.isfinite(number := any_float(rng))]
    text = native.encode(floats, None, Piece)[0]
    assert text.decode()[1:-1].split(",") == list(map(repr, floats))
    assert native.decode(text, 0, ()) == floats


def test_other_classes_holes_and_flaws_come_out_the_same(both, native):
    for seed in SEEDS:
        value = any_value(random.Random(seed), 3, OTHERS + FLAWS * (seed % 2))
        both(lambda value=value: encode(value), f"SEED={seed}")
        if seed % 2 == 0:
            text, holes = encode(value)
            both(lambda t=text, h=holes: _decode.parse_json(t, 0, h), f"SEED={seed}")
    text, holes = native.encode(OTHERS, _encode._stand_in_for_native, Piece)
    assert text == b'[1,"red",2.5,"2030-01-31",[1,3],"",""]'
    assert native.decode(text, 0, [(offset, 7) for offset, _ in holes])[-2:] == [7, 7]


@pytest.mark.parametrize("depth", [99, 100, 101, 199, 201, 5000])
def test_depth_and_cycles_come_out_the_same(both, depth):
    value, cycle = 0, []
    cycle.append(cycle)
    for level in range(depth):
        value = [value] if level % 2 else {"k": value}
    both(lambda: encode(value), depth)
    both(lambda: encode(cycle), "a cycle")
    both(lambda: len(_decode.parse_json(b"[" * depth + b"]" * depth)), depth)


def test_damaged_text_comes_out_the_same(both):
    splices = [
        b"",
        b",",
        b"]",
        b'"',
        b"\\",
        b"\\ud83d",
        b"\\u12",
        b"\xff",
        b"\x01",
        b"0",
        b"-",
        b"e",
    ]
    splices += [b".", b" ", b"NaN", b"1e999", b"9" * 25]
    for seed in SEEDS:
        rng = random.Random(seed)
        text = json.dumps(any_value(rng, 2, []), ensure_ascii=rng.random() < 0.5).encode()
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(splices) + text[at + rng.choice([0, 1, 1000]) :]
        both(lambda text=text: _decode.parse_json(text), f"SEED={seed}")


def test_a_value_that_changes_while_it_is_written_does_no_harm(native):
    value = {"a": [object(), "x" * 100, object()], "b": "y" * 100}

    def clear(_):
        value.get("a", []).clear()
        value.clear()

    assert native.encode(value, clear, Piece)[0] == b'{"a":[null]}'


def test_nothing_leaks_and_the_collector_is_left_as_it_was(native, monkeypatch):
    monkeypatch.setattr(_decode, "native", native)
    value = [{"key": "text\n", "n": 2**40, "data": b"x", "more": [0.5, None]}] * 1000
    text = json.dumps([{"key": "text\n", "n": 2**40, "more": [0.5, None]}] * 1000).encode()

    def work():
        native.encode(value, _encode._stand_in_for_native, Piece)
        outcome(lambda: native.encode([*value, math.nan], _encode._stand_in_for_native, Piece))
        assert len(_decode.parse_json(text)) == 1000
        outcome(lambda: native.decode(text[:-9], 0, ()))

    work()
    references = sys.getrefcount(value[0])
    tracemalloc.start()
    for _ in range(20):
        work()
    assert gc.isenabled()
    gc.collect()
    kept_bytes = tracemalloc.get_traced_memory()[0]
    kept_references = sys.getrefcount(value[0]) - references
    tracemalloc.stop()
    assert kept_bytes < 10_000 and kept_references == 0


def test_an_instance_uses_the_core_where_there_is_one(evaluator, sdk, native_sdk):
    is_loaded = evaluator.call(code="'levada._native' in sys.modules")
    assert is_loaded == (sdk == native_sdk)
