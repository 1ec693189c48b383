"""Starts an instance. The agent runs this file with the workflow's folder as working directory."""

import os
import sys

# multiprocessing imports the main file again in the processes that it spawns.
if __name__ == "__main__":
    sdk = os.path.dirname(os.path.realpath(__file__))
    # Python puts it there itself, unless PYTHONSAFEPATH is set.
    if sys.path[0] != sdk:
        sys.path.insert(0, sdk)

    # To compile the SDK takes as long as the rest of a start, and its folder is the agent's own.
    sys.dont_write_bytecode = False
    from levada._instance import main

    main()
