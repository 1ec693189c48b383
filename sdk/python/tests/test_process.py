import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from fake_agent import TIMEOUT_SECONDS

# The sum is one long call into C, during which no Python signal handler can run.
BUSY = """
import subprocess
def run(busy):
    if busy:
        print("busy")
        sum(range(10**10))
    return subprocess.Popen(["sleep", "60"]).pid
"""


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def make_busy(agent):
    agent.socket.sendall(agent.call_frame({"busy": True}))
    assert eventually(lambda: "busy" in agent.output())


def test_closing_the_lifeline_kills_a_busy_instance_and_its_children(start):
    agent = start(BUSY)
    child = agent.call(busy=False)
    make_busy(agent)
    agent.lifeline.close()
    assert agent.process.wait(5) == -signal.SIGKILL
    assert eventually(lambda: has_ended(child))


def test_the_lifeline_ends_a_containers_first_process(start):
    launcher = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("cannot make a pid namespace")
    agent = start(BUSY, launcher=launcher)
    assert agent.call(busy=False) == 2
    make_busy(agent)
    agent.lifeline.close()
    assert agent.process.wait(5) == signal.SIGIO


def test_the_end_of_the_socket_ends_the_instance_and_its_children(start):
    agent = start(BUSY)
    child = agent.call(busy=False)
    agent.hang_up()
    assert agent.wait() == -signal.SIGKILL
    assert eventually(lambda: has_ended(child))
    assert agent.output() == ""


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize(
    ("code", "status", "output"), [(3, 3, ""), (None, 0, ""), ("no", 1, "no\n")]
)
def test_an_exit_ends_the_process_despite_threads(start, keyword, code, status, output):
    agent = start(f"""
        import sys, threading, time
        {keyword} run(code):
            threading.Thread(target=time.sleep, args=[60]).start()
            sys.exit(code)
    """)
    with pytest.raises(EOFError):
        agent.call(code=code)
    assert (agent.wait(), agent.output()) == (status, output)


def test_subprocesses_inherit_no_descriptors(evaluator):
    evaluator.call(code="os.system('ls -l /proc/self/fd')", data=bytes(100_000))
    assert "/dev/null" in evaluator.output()
    for kind in ("socket:", "pipe:", "memfd:"):
        assert kind not in evaluator.output()


@pytest.mark.parametrize(("ending", "status"), [("return bytes(10**5)", 0), ("raise TypeError", 1)])
def test_a_forked_child_never_answers(start, ending, status):
    agent = start(f"""
        import os, levada
        def run():
            if os.fork() == 0:
                levada.buffer(10**5)
                {ending}
            return os.waitstatus_to_exitcode(os.wait()[1])
    """)
    assert [agent.call(), agent.call()] == [status] * 2
    assert agent.memory == {}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_works(start, tmp_path, method):
    agent = start("""
        import multiprocessing, levada
        def square(n): return n * n
        def run(method):
            with multiprocessing.get_context(method).Pool(2) as pool:
                return pool.map(square, [2, 3])
    """)
    assert [agent.call(method=method), agent.call(method=method)] == [[4, 9]] * 2
    assert list(tmp_path.rglob("__pycache__")) == []


def test_the_soft_descriptor_limit_is_raised(start):
    agent = start(
        "import resource\ndef run(): return resource.getrlimit(resource.RLIMIT_NOFILE)[0]",
        launcher=["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh"],
    )
    assert agent.call() == min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)


def test_a_change_of_directory_ends_with_its_call(start):
    agent = start("import os\ndef run(): return [os.getcwd(), os.chdir('/')]")
    assert agent.call() == agent.call()
