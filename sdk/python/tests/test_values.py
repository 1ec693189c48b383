import array
import json

import pytest
from fake_agent import INLINE_BYTES, LARGE, Packed, Raised

BIG = bytes(range(256)) * (LARGE // 256)


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


def test_values_come_back_as_they_went(evaluator):
    for value in [
        None,
        [True, False, 0, -(2**63), 2**64 - 1, 1.0, -0.0, 5e-324, 1.7976931348623157e308],
        {"z": 1, "a": 2, "": "", "$blob": "NaN"},
        'é 😀 \0 \u2028 \ufeff " \\ \n',
        "ü" * 500_000,
        nested(100),
        b"",
        BIG,
        {"é": ["", b"a", "😀", "", BIG, {"NaN": b"b"}], "last": ""},
        [b"x" * INLINE_BYTES, b"y" * (INLINE_BYTES + 1)],
        [bytes([n % 256]) * 1000 for n in range(2000)],
        [BIG] * 150,
    ]:
        assert repr(evaluator.call(code="x", x=value)) == repr(value)
        assert evaluator.held == []


def test_json_parts_fill_holes_at_any_depth(evaluator):
    sent = [b"a", Packed({"k": Packed([BIG, "x" * LARGE, b"c"]), "n": Packed(1)}), b"d"]
    expected = [b"a", {"k": [BIG, "x" * LARGE, b"c"], "n": 1}, b"d"]
    assert evaluator.call(code="x", x=sent) == expected


def test_frames_may_arrive_in_pieces_or_together(evaluator):
    call = evaluator.call_frame({"code": "x", "x": [1, b"a"]})
    for index in range(len(call)):
        evaluator.socket.sendall(call[index : index + 1])
    assert evaluator.answer() == [1, b"a"]
    evaluator.socket.sendall(call * 2 + call[:3])
    assert [evaluator.answer(), evaluator.answer()] == [[1, b"a"]] * 2
    evaluator.socket.sendall(call[3:])
    assert evaluator.answer() == [1, b"a"]


def test_other_types_become_json_or_bytes(evaluator):
    for code, expected in {
        "(1, (2,))": [1, [2]],
        "collections.Counter('aab')": {"a": 2, "b": 1},
        "enum.IntEnum('Level', 'low').low": 1,
        "{1: 'a', None: 'b', 'c': 2.5}": {"1": "a", "null": "b", "c": 2.5},
        "bytearray(b'ab')": b"ab",
        "memoryview(b'abcd')[::2]": b"ac",
        "array.array('H', range(9000))": array.array("H", range(9000)).tobytes(),
    }.items():
        assert evaluator.call(code=code) == expected


def test_numpy_arrays_go_in_c_order_and_its_scalars_as_numbers(numpy_evaluator):
    import numpy

    for code in [
        "numpy.arange(9000.0).reshape(90, 100)",
        "numpy.arange(9000).reshape(90, 100).T",
        "numpy.arange(9000, dtype='>u2')[::-3]",
        "numpy.ones(4, 'f2')",
        "numpy.ones(4, [('Offset', 'i4'), ('b', 'f8')])",
        "numpy.zeros((0, 3))",
    ]:
        assert numpy_evaluator.call(code=code).data == eval(code, {"numpy": numpy}).tobytes()
    scalars = "[numpy.uint64(2**64 - 1), numpy.float32(0.5), numpy.bool_(1), numpy.array(2.0)]"
    assert repr(numpy_evaluator.call(code=scalars)) == repr([2**64 - 1, 0.5, True, 2.0])
    for code, cause in {
        "[numpy.float32('nan')]": "NaN",
        "[numpy.array([{}])]": "Python objects",
        "[numpy.complex64(1)]": "complex64",
        "[numpy.timedelta64(1, 's')]": "timedelta64",
    }.items():
        with pytest.raises(Raised, match=rf"result\[0\]: .*{cause}"):
            numpy_evaluator.call(code=code)


def test_a_path_is_its_files_bytes(evaluator, tmp_path):
    (tmp_path / "small").write_bytes(b"a\r\n")
    (tmp_path / "large").write_bytes(BIG)
    code = "{name: pathlib.Path(name) for name in ['small', 'large']}"
    assert evaluator.call(code=code) == {"small": b"a\r\n", "large": BIG}
    assert len(evaluator.returned) == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("2**64", "result: the integer does not fit in 64 bits"),
        ("{'a': [0, -2**63 - 1]}", "result['a'][1]: the integer does not fit"),
        ("[10**5000]", "result[0]: the integer does not fit"),
        ("[b'', float('nan')]", "result[1]: JSON has no NaN"),
        ("{'x': -1e999}", "result['x']: JSON has no -Infinity"),
        ("['a\\ud800']", "result[0]: the string has a lone surrogate (U+D800 at index 1)"),
        ("[b'', '\\udc00']", "result[1]: the string has a lone surrogate"),
        ("[{'\\udc00': b''}]", "result[0]: a key has a lone surrogate"),
        ("{'tags': range(1)}", "result['tags']: an object of type range is not JSON or bytes"),
        ("(n for n in [])", "result: an object of type generator"),
        ("[{(1, 2): 3}]", "result[0]: a key is of type tuple"),
        ("{b'k': 3}", "result: a key is of type bytes"),
        ("[{'1': 0, 1: 0}]", "result[0]: the keys '1' and 1 are the same in JSON"),
        ("(a := [1], a.append({'again': a}))[0]", "result[1]['again']: it contains itself"),
        ("[deep]", "[0]...: a value may nest at most 100 deep"),
        ("[pathlib.Path('absent')]", "result[0]: there is no file at absent"),
        ("pathlib.Path('.')", "result: there is no file at ."),
    ],
)
def test_a_flawed_result_names_cause_and_place(evaluator, code, message):
    with pytest.raises(Raised) as raised:
        evaluator.call(code=code, deep=nested(100))
    assert message in raised.value.message
    assert raised.value.trace == f"{raised.value.types[0]}: {raised.value.message}\n"
    assert evaluator.call(code="[b'next']") == [b"next"]
