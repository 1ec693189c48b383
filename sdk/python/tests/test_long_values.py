import contextlib
import gc

import pytest
from fake_agent import Raised

RECORDS = [{"id": n, "tags": ["a"]} for n in range(20_000)]
WATCHED = """
import gc, weakref
collections, cycles = [], []
gc.callbacks.append(lambda phase, _: collections.append(phase))

class Cycle:
    def __init__(self):
        self.me = self
        cycles.append(weakref.ref(self))

def run(code, records=None):
    return eval(code)
"""


def test_long_arguments_set_off_no_collection(start):
    agent = start(WATCHED)
    code = "(len([it for it in records if it['id'] % 10]), len(collections))"
    agent.call(code=code, records=RECORDS)
    agent.call(code="(gc.collect(), collections.clear())")
    assert agent.call(code=code, records=RECORDS) == [18_000, 0]


def test_garbage_is_collected_as_soon_as_without_them(start):
    agent = start(WATCHED)
    code = "sum(Cycle() is None for _ in range(15_000)) + sum(it() is not None for it in cycles)"
    assert agent.call(code=code, records=RECORDS) < 3 * gc.get_threshold()[0]


def test_garbage_does_not_pile_up_over_many_such_calls(start):
    agent = start(WATCHED)
    for _ in range(50):
        agent.call(code="sum(Cycle() is None for _ in range(200))", records=RECORDS[:3000])
    assert agent.call(code="sum(it() is not None for it in cycles)") < 3 * gc.get_threshold()[0]


@pytest.mark.parametrize(
    "code", ["None", "1 / 0", "gc.set_threshold(12345)", "gc.set_threshold(0)", "gc.disable()"]
)
def test_the_collector_is_left_as_the_function_set_it(start, code):
    agent = start(WATCHED)
    state = "(gc.isenabled(), gc.get_threshold(), len(gc.callbacks))"

    def state_after(**arguments):
        agent.call(code=f"(gc.enable(), gc.set_threshold({gc.get_threshold()[0]}))")
        for _ in range(2):
            with contextlib.suppress(Raised):
                agent.call(code=code, **arguments)
        return agent.call(code=state)

    assert state_after(records=RECORDS) == state_after()


def test_long_values_are_freed_before_the_next_call(start):
    agent = start(WATCHED + "class Row(dict): ...")
    remember = "(cycles.append(weakref.ref(row := Row())), records.append(row), records)[2]"
    assert agent.call(code=remember, records=RECORDS) == [*RECORDS, {}]
    assert agent.held == []
    assert agent.call(code="[it() is None for it in cycles]") == [True]
