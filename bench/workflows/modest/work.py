import os
import time

# With the interpreter, this makes about 35 MiB.
MODEL = b"x" * (29 << 20)
SECONDS = float(os.environ.get("WAIT_SECONDS", "0.1"))


def increment(x: int) -> int:
    time.sleep(SECONDS)
    return x + 1
