"""Forks instances, which so skip the start of Python.

Its stdin is a socket to the agent, on which it first says that it is ready. A request for a fork
is variables, each `NAME=VALUE` and a zero byte, with two descriptors: the output, and a latch that
gets a byte when the instance may begin. The answer is the child's id. A request with no
descriptors is the id of a child that may now be reaped.
"""

from __future__ import annotations

import _socket
import gc
import os
import sys
from importlib.machinery import SourceFileLoader
from select import select

_LOOK_SECONDS = 1.0
_REQUEST_BYTES = 16 << 10


def serve() -> None:
    """Returns only in a child."""
    agent = _socket.socket(fileno=os.dup(0))
    folder = os.getcwd()
    children: set[int] = set()
    released: set[int] = set()
    agent.send(b"ready")
    # A folder is removed when its version is.
    while children or os.stat(".").st_nlink:
        for child in list(released):
            if os.waitpid(child, os.WNOHANG)[0]:
                released.remove(child)
                children.remove(child)
        if not select([agent], [], [], _LOOK_SECONDS)[0]:
            continue
        request, ancillary, _, _ = agent.recvmsg(_REQUEST_BYTES, _socket.CMSG_SPACE(8))
        if not request:
            break
        if not ancillary:
            released.add(int(request))
            continue
        output, latch = memoryview(ancillary[0][2]).cast("i")
        if not (child := os.fork()):
            agent.close()
            return become_instance(folder, request, output, latch)
        os.setpgid(child, child)
        os.close(output)
        os.close(latch)
        children.add(child)
        agent.send(b"%d" % child)
    os._exit(0)


def become_instance(folder: str, variables: bytes, output: int, latch: int) -> None:
    nothing = os.open(os.devnull, os.O_RDONLY)
    for stream, file in enumerate([nothing, output, output]):
        os.dup2(file, stream)
    for variable in variables.split(b"\0")[:-1]:
        name, _, value = variable.partition(b"=")
        os.environb[name] = value
    if not os.read(latch, 1):
        os._exit(0)
    for file in (nothing, output, latch):
        os.close(file)
    # A version that was removed and has come back is in a new folder of the same name.
    os.chdir(folder)


def has_run_other_code() -> bool:
    """Such as a tracer, whose threads a fork would lack, and whose sockets it would share."""
    library = os.path.dirname(os.__file__)
    hooks = [sys.modules.get(name) for name in ("sitecustomize", "usercustomize")]
    return (
        any(hook and os.path.dirname(hook.__file__ or "") != library for hook in hooks)
        or len(os.listdir("/proc/self/task")) > 1
    )


def compile_the_rest(sdk: str) -> None:
    """Instances import these only when they need them, and write no bytecode by then."""
    for name in ("_parts", "_report", "_rules", "_signatures"):
        SourceFileLoader(name, f"{sdk}/levada/{name}.py").get_code(name)


# multiprocessing imports the main file again in the processes that it spawns.
if __name__ == "__main__":
    if has_run_other_code():
        os._exit(0)
    sdk = os.path.dirname(os.path.realpath(__file__))
    if sys.path[0] != sdk:
        sys.path.insert(0, sdk)
    sys.dont_write_bytecode = False
    from levada._instance import main

    compile_the_rest(sdk)
    # So that collections in the children leave these pages shared.
    gc.freeze()
    serve()
    main()
