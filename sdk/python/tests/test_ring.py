import math
import mmap
import os
import select
import struct
import threading
import time

import pytest
from fake_agent import shared_memory

from levada import _ring

SLOT_BYTES = 2048
POSTED, TAKEN, ANSWERED, SKIPPED = 1, 2, 3, 4
INSTANCE_SLEEPS, AGENT_SLEEPS = 0, 64
NOW, PIPELINED = 0, 1


@pytest.fixture(params=["CallRing", "NativeCallRing"])
def ring_class(request, native, monkeypatch):
    monkeypatch.setattr(_ring, "native", native)
    return getattr(_ring, request.param)


def post(posts):
    file = shared_memory()
    os.ftruncate(file, 65 * SLOT_BYTES)
    memory = mmap.mmap(file, 65 * SLOT_BYTES)
    for slot, (order, begin_by) in enumerate(posts, 1):
        struct.pack_into(
            "<BB4xdIBB", memory, slot * SLOT_BYTES, POSTED, order, begin_by, 1, 4, slot
        )
    return file, memory


def test_a_call_whose_lease_has_run_out_is_skipped_with_those_behind_it(ring_class):
    late, soon = time.monotonic() - 1, time.monotonic() + 600
    file, memory = post(
        [(NOW, soon), (PIPELINED, late), (PIPELINED, soon), (NOW, late), (NOW, math.inf)]
    )
    ring = ring_class(os.open(os.devnull, os.O_WRONLY), file, *os.pipe())
    taken = [ring.take()[-1], ring.take()[-1]]
    ring.close()
    assert taken == [1, 5]
    assert list(memory[SLOT_BYTES::SLOT_BYTES][:5]) == [TAKEN, SKIPPED, SKIPPED, SKIPPED, TAKEN]


def test_an_answer_goes_by_its_slot_unless_it_is_long_or_the_call_has_printed(ring_class):
    file, memory = post([(NOW, math.inf)] * 3)
    (printed, output), (doorbell, rings) = os.pipe(), os.pipe()
    ring = ring_class(output, file, os.open(os.devnull, os.O_RDONLY), rings)
    memory[AGENT_SLEEPS] = 1
    assert ring.take() and ring.answer(b"a" * 2034)
    assert memory[SLOT_BYTES] == ANSWERED and memory[SLOT_BYTES + 14 :][:2034] == b"a" * 2034
    assert 0 <= struct.unpack_from("<f", memory, SLOT_BYTES + 2)[0] < 600
    assert os.read(doorbell, 2) == b"\0" and memory[AGENT_SLEEPS] == 0
    assert ring.take() and not ring.answer(b"a" * 2035)
    os.write(output, b"hello")
    assert ring.take() and not ring.answer(b"a")
    assert list(memory[SLOT_BYTES::SLOT_BYTES][:3]) == [ANSWERED, TAKEN, TAKEN]
    ring.close()
    os.close(printed)
    os.close(doorbell)


def test_an_instance_that_is_asked_to_sleep_stops_polling_until_its_doorbell_rings(ring_class):
    file, memory = post([])
    doorbell, rings = os.pipe()
    ring = ring_class(os.open(os.devnull, os.O_WRONLY), file, doorbell, os.dup(rings))
    ring._patience.window = 600
    taken = []
    instance = threading.Thread(target=lambda: taken.append(ring.take()[-1]), daemon=True)
    memory[INSTANCE_SLEEPS] = 1
    os.write(rings, b"\0")
    instance.start()
    deadline = time.monotonic() + 30
    while select.select([doorbell], [], [], 0)[0]:
        assert time.monotonic() < deadline, "it still polls"
        time.sleep(0.001)
    struct.pack_into("<B4xdIBB", memory, SLOT_BYTES + 1, NOW, math.inf, 1, 4, 7)
    memory[SLOT_BYTES] = POSTED
    os.write(rings, b"\0")
    instance.join(30)
    assert taken == [7] and memory[INSTANCE_SLEEPS] == 0
    ring.close()
    os.close(rings)
