import math
import mmap
import os
import struct
import time

from fake_agent import shared_memory

from levada._ring import CallRing

SLOT_BYTES = 2048
POSTED, TAKEN, SKIPPED = 1, 2, 4
NOW, PIPELINED = 0, 1


def test_a_call_whose_lease_has_run_out_is_skipped_with_those_behind_it():
    file = shared_memory()
    os.ftruncate(file, 65 * SLOT_BYTES)
    memory = mmap.mmap(file, 65 * SLOT_BYTES)
    late, soon = time.monotonic() - 1, time.monotonic() + 600
    posts = [(NOW, soon), (PIPELINED, late), (PIPELINED, soon), (NOW, late), (NOW, math.inf)]
    for slot, (order, begin_by) in enumerate(posts, 1):
        struct.pack_into(
            "<BB4xdIBB", memory, slot * SLOT_BYTES, POSTED, order, begin_by, 1, 4, slot
        )

    ring = CallRing(os.open(os.devnull, os.O_WRONLY), file, *os.pipe())
    taken = [ring.take()[-1], ring.take()[-1]]
    ring.close()
    assert taken == [1, 5]
    assert list(memory[SLOT_BYTES::SLOT_BYTES][:5]) == [TAKEN, SKIPPED, SKIPPED, SKIPPED, TAKEN]
