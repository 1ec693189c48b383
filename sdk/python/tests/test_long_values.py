import contextlib
import gc

import pytest
from fake_agent import LARGE, Packed, Raised

RECORDS = [{"id": n, "tags": ["a"]} for n in range(50_000)]
FEW = 3 * gc.get_threshold()[0]
WATCHED = """
import gc, time, weakref
import levada
collections, made = [], []
gc.callbacks.append(lambda phase, _: collections.append(phase))

class Cycle:
    def __init__(self):
        self.me = self
        made.append(weakref.ref(self))

class Slow(dict):
    def __del__(self):
        time.sleep(0.2)
        open("finalised", "w").close()

def alive():
    return sum(it() is not None for it in made)

def run(code, records=None):
    return eval(code, {**globals(), "records": records})
"""


@pytest.mark.parametrize("records", [RECORDS, Packed(RECORDS)], ids=["whole", "packed"])
def test_long_arguments_are_not_gone_through(start, records):
    agent = start(WATCHED)
    young = "len(gc.get_objects(0)) + len(gc.get_objects(1))"
    code = f"(len([it for it in records if it['id'] % 10]), {young})"
    kept, young_objects = agent.call(code=code, records=records)
    assert kept == 45_000 and young_objects < FEW


@pytest.mark.parametrize("first", ["None", "records.clear()"])
def test_garbage_is_collected_as_soon_as_without_them(start, first):
    agent = start(WATCHED)
    code = f"({first}, sum(Cycle() is None for _ in range(30_000)), alive())[2]"
    assert agent.call(code=code, records=RECORDS) < FEW


@pytest.mark.parametrize("last", ["None", "1 / 0"])
def test_arguments_that_became_a_cycle_are_collected_before_the_next_call(start, last):
    agent = start(WATCHED)
    with contextlib.suppress(Raised):
        agent.call(code=f"(records.extend([records, Cycle()]), {last})", records=RECORDS)
    assert agent.call(code="(len(made), alive())") == [1, 0]


def test_garbage_of_earlier_calls_does_not_last_through_theirs(start):
    agent = start(WATCHED)
    agent.call(code="Cycle() is None")
    assert agent.call(code="alive()", records=RECORDS) == 0


def test_a_collector_that_is_off_stays_off(start):
    agent = start(WATCHED)
    agent.call(code="(gc.disable(), collections.clear())", records=RECORDS)
    assert agent.call(code="(gc.isenabled(), collections)", records=RECORDS) == [False, []]


@pytest.mark.parametrize("result", ["None", "records"])
def test_finalisers_in_arguments_and_results_run_before_the_answer(start, tmp_path, result):
    agent = start(WATCHED)
    agent.call(code=f"records.append(Slow()) or {result}", records=RECORDS)
    assert (tmp_path / "finalised").exists()


def test_a_buffer_that_is_put_in_an_argument_is_handed_on_without_a_copy(start):
    agent = start(WATCHED)
    code = f"records.append(levada.buffer({LARGE})) or records[-1]"
    assert agent.call(code=code, records=RECORDS) == bytes(LARGE)
    assert agent.granted == agent.returned and agent.held == []


def test_a_long_result_is_freed_before_the_next_call(start):
    agent = start(WATCHED + "import sys\nrow = []")
    references = agent.call(code="sys.getrefcount(row)")
    assert len(agent.call(code=f"[row] * {LARGE}")) == LARGE
    assert agent.call(code="sys.getrefcount(row)") == references
