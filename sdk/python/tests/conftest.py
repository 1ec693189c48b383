import sys
import textwrap

import pytest
from fake_agent import SDK, FakeAgent

sys.path.insert(0, str(SDK))

EVALUATE = """
import array, collections, enum, os, pathlib, sys
import levada

def run(code, **names):
    return eval(code, {**globals(), **names})
"""


@pytest.fixture
def start(tmp_path):
    """Starts an instance of `source`, which is `main.py`, and waits until it is ready."""
    agents = []

    def start(source="", handler="main.run", files=(), **options):
        for name, text in {"main.py": source, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text), "utf-8")
        agents.append(FakeAgent(tmp_path, handler, **options))
        agents[-1].answer()
        return agents[-1]

    start.agents = agents
    yield start
    for agent in agents:
        agent.close()


@pytest.fixture
def evaluator(start):
    """An instance that returns the value of its argument `code`, which sees the other arguments."""
    return start(EVALUATE)


@pytest.fixture
def numpy_evaluator(start):
    pytest.importorskip("numpy")
    return start("import numpy" + EVALUATE)
