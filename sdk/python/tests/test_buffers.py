import pytest
from fake_agent import LARGE, Raised

import levada

FILL = """
import levada
kept = []

def run(size, code):
    data = levada.buffer(size)
    data[:] = bytes(n % 251 for n in range(size))
    return eval(code)
"""
FILLED = bytes(n % 251 for n in range(LARGE))


@pytest.mark.parametrize(
    ("code", "end"), [("data", None), ("data[:-9]", -9), ("data.cast('I')", None)]
)
def test_a_buffer_or_its_start_is_handed_on_without_a_copy(start, code, end):
    agent = start(FILL)
    assert agent.call(size=LARGE, code=code) == FILLED[:end]
    assert agent.granted == agent.returned == [1]
    assert agent.held == []


def test_so_is_an_array_over_it(start):
    pytest.importorskip("numpy")
    agent = start("import numpy" + FILL)
    assert agent.call(size=LARGE, code="numpy.frombuffer(data, 'f4').reshape(4, -1)").data == FILLED
    assert agent.granted == agent.returned == [1]


def test_other_slices_and_repeats_are_copied(start):
    agent = start(FILL)
    returned = agent.call(size=LARGE, code="[data[251:], data[::2], data[:3], data, data]")
    assert returned == [FILLED[251:], FILLED[::2], FILLED[:3], FILLED, FILLED]
    assert agent.returned == [2, 3, 1, 4]


def test_a_kept_output_is_copied_and_held_until_dropped(start):
    agent = start(FILL)
    assert agent.call(size=LARGE, code="kept.append(data[5:]) or data") == FILLED
    assert (agent.held, agent.returned) == ([1], [2])
    assert agent.call(size=0, code="kept[0].obj") == FILLED + bytes(len(agent.memory[1]) - LARGE)
    assert (agent.held, agent.returned) == ([1], [3])
    agent.call(size=0, code="kept.clear()")
    assert agent.held == []


def test_a_kept_argument_is_held_even_after_an_exception(start):
    agent = start("""
        kept = []
        def run(data: memoryview, keep):
            if keep:
                kept.append(memoryview(data))
                data.release()
            raise ValueError
    """)
    for keep, held in [(False, []), (True, [2]), (False, [2])]:
        with pytest.raises(Raised):
            agent.call(data=FILLED, keep=keep)
        assert agent.held == held


def test_garbage_does_not_hold_a_buffer(start):
    agent = start(FILL)
    assert agent.call(size=LARGE, code="(cycle := [data]).append(cycle) or data") == FILLED
    assert (agent.held, agent.returned) == ([], [1])


def test_old_garbage_holds_only_a_few(start):
    agent = start(FILL)
    code = "(cycle := [data]).append(cycle) or kept.clear() or kept.append(cycle)"
    for _ in range(30):
        agent.call(size=LARGE, code=code)
        assert 1 <= len(agent.held) <= 4


def test_a_returned_argument_is_copied(start):
    agent = start("def run(data: memoryview): return data")
    assert agent.call(data=FILLED) == FILLED
    assert (agent.held, agent.lent, agent.returned) == ([], [1], [2])


def test_bytes_go_inline_when_nothing_is_granted(start):
    agent = start(FILL)
    agent.has_memory = False
    assert agent.call(size=LARGE, code="[data, 'x' * size]") == [FILLED, "x" * LARGE]


def test_threads_may_ask_for_buffers_at_once(start):
    agent = start("""
        from concurrent.futures import ThreadPoolExecutor
        import levada

        def run(size):
            def fill(byte):
                data = levada.buffer(size)
                data[:] = bytes([byte]) * size
                return data
            with ThreadPoolExecutor(8) as pool:
                return list(pool.map(fill, range(64)))
    """)
    assert agent.call(size=LARGE) == [bytes([byte]) * LARGE for byte in range(64)]
    assert sorted(agent.returned) == agent.granted


def test_forgotten_buffers_are_unmapped_and_closed(evaluator):
    count = "[len(os.listdir('/proc/self/fd')), open('/proc/self/maps').read().count('memfd:')]"
    before = evaluator.call(code=count)
    evaluator.call(code="x", x=[FILLED] * 3)
    buffers = evaluator.lent + evaluator.granted
    assert evaluator.call(code=count) == [before[0] + 6, 6]
    evaluator.forget(buffers)
    assert evaluator.call(code=count) == before


def test_a_buffer_made_at_import_is_plain_memory(start):
    agent = start(f"import levada\ndata = levada.buffer({LARGE})\ndef run(): return data")
    assert agent.call() == bytes(LARGE)
    assert agent.held == []


def test_outside_levada_a_buffer_is_plain_memory():
    data = levada.buffer(3)
    data[1] = 7
    assert data == b"\0\7\0"
    with pytest.raises(ValueError, match="-1 bytes"):
        levada.buffer(-1)
    with pytest.raises(TypeError, match="whole number"):
        levada.buffer(1.5)
