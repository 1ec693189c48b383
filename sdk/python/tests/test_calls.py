import sys
import time

import pytest
from fake_agent import CONTEXT, SDK, Raised

import levada


def failure(agent, **arguments):
    with pytest.raises(Raised) as raised:
        agent.call(**arguments)
    return raised.value


def test_context_describes_the_call(evaluator):
    expected = {**CONTEXT, "node": "n1"}
    code = "{name: getattr(levada.context(), name) for name in names}"
    assert evaluator.call(code=code, names=list(expected)) == expected


def test_there_is_no_context_outside_levada():
    with pytest.raises(RuntimeError, match="only during a call"):
        levada.context()


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_an_exception_has_its_bases_and_only_the_users_frames(start, keyword):
    agent = start(f"""
        import levada
        class Refused(KeyError): ...
        {keyword} run(fail):
            try:
                return len(levada.buffer(-fail))
            except ValueError as error:
                raise Refused(7) from error
    """)
    raised = failure(agent, fail=1)
    assert raised.types == ["Refused", "KeyError", "LookupError", "Exception", "BaseException"]
    assert raised.message == "7"
    assert raised.trace.count('File "') == raised.trace.count('main.py", line') == 2
    assert str(SDK / "levada") not in raised.trace
    assert agent.call(fail=0) == 0


@pytest.mark.parametrize(
    ("statement", "kind", "message"),
    [
        ("raise KeyboardInterrupt", "KeyboardInterrupt", ""),
        ("raise ValueError('a\\udc80')", "ValueError", "a\\udc80"),
        ("raise ValueError('x' * 10**7)", "ValueError", "characters cut"),
        ("raise type('Mute', (Exception,), {'__str__': None})", "Mute", "__str__ failed"),
        ("run()", "RecursionError", "recursion"),
        ("bytearray(1 << 60)", "MemoryError", ""),
    ],
)
def test_odd_exceptions_are_reported_briefly(start, statement, kind, message):
    agent = start(f"def run():\n {statement}")
    for _ in range(2):
        raised = failure(agent)
        assert raised.types[0] == kind
        assert message in raised.message
        assert len(raised.message) + len(raised.trace) < 21_000


def test_wrong_arguments_are_set_beside_the_right_ones(start):
    agent = start("def run(text, limit=1): return text + limit")
    assert failure(agent, txt="a").message.endswith(
        "(the step's `with` gives txt; the function takes text, limit)"
    )
    assert "gives nothing" in failure(agent).message
    assert "`with`" not in failure(agent, text="a").message


def test_async_calls_share_one_loop(start):
    agent = start("""
        import asyncio
        queue = asyncio.Queue()
        tasks = []
        async def run(first):
            if first:
                tasks.append(asyncio.create_task(queue.get()))
                return await asyncio.sleep(0, "waiting")
            queue.put_nowait(b"done")
            return await tasks[0]
    """)
    assert [agent.call(first=True), agent.call(first=False)] == ["waiting", b"done"]


def test_output_is_utf8_and_flushed_before_the_answer(start):
    agent = start(
        """
        import sys
        def run():
            print("é \\udc80", end="")
            sys.stderr.write("😀")
        """,
        launcher=["env", "PYTHONIOENCODING=ascii"],
    )
    agent.call()
    assert agent.output() == "é \\udc80😀"


def test_closing_stdout_does_not_end_the_instance(evaluator):
    assert evaluator.call(code="sys.stdout.close()") is None
    assert evaluator.call(code="1") == 1


def test_tmpdir_is_emptied_without_following_links(start, tmp_path):
    agent = start("""
        import os, subprocess
        def run(script):
            before = os.listdir(os.environ["TMPDIR"])
            subprocess.run(script, shell=True, cwd=os.environ["TMPDIR"], check=True)
            return before
    """)
    mess = f"mkdir -p a/b; touch .f a/b/g; ln -s {tmp_path} a/link; ln -s {tmp_path} l; chmod 0 a/b"
    for script in [mess, 'rmdir "$TMPDIR"', "touch f", "true"]:
        assert agent.call(script=script) == []
    assert (tmp_path / "main.py").exists()

    time.sleep(2.1)  # From now on the SDK trusts the folder's timestamp.
    for script in ["true", "true", "touch f", "true"]:
        assert agent.call(script=script) == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it has no exception groups")
@pytest.mark.parametrize(("other", "after"), [("levada.Retry(2)", 2), ("KeyError()", None)])
def test_a_group_of_nothing_but_retries_asks_for_the_longest_wait(start, other, after):
    agent = start(f"import levada\ndef run(): raise ExceptionGroup('', [levada.Retry(1), {other}])")
    with pytest.raises(Raised) as raised:
        agent.call()
    assert raised.value.retry_after == after
