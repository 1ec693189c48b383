"""Uses memory as told on stdin, and answers each line when it is done."""

import mmap
import os
import sys

MIB = 1 << 20
CHUNK = bytes(1 << 16)
maps = []
files = []

for line in sys.stdin:
    for order in line.split(";"):
        verb, _, mib = order.strip().partition(" ")
        if verb == "touch":
            maps.append(mmap.mmap(-1, int(mib) * MIB, flags=mmap.MAP_PRIVATE))
            for at in range(0, int(mib) * MIB, mmap.PAGESIZE):
                maps[-1][at] = 1
        elif verb == "write":
            files.append(os.memfd_create("growth"))
            for _ in range(int(mib) * MIB // len(CHUNK)):
                os.write(files[-1], CHUNK)
        elif verb == "free":
            while maps:
                maps.pop().close()
            while files:
                os.close(files.pop())
    print("done", flush=True)
