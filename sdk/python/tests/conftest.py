import importlib.util
import shutil
import subprocess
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


@pytest.fixture(scope="session")
def native_sdk(tmp_path_factory):
    """A copy of the SDK with its native core, as an agent unpacks it."""
    sdk = tmp_path_factory.mktemp("sdk")
    shutil.copytree(SDK / "levada", sdk / "levada")
    shutil.copy(SDK / "boot.py", sdk)
    build = ["rustc", "@rustc-flags", "src/lib.rs", "-o", sdk / "levada/_native.abi3.so"]
    subprocess.run(build, cwd=SDK / "core", check=True)
    return sdk


@pytest.fixture(scope="session")
def native(native_sdk):
    spec = importlib.util.spec_from_file_location("_native", native_sdk / "levada/_native.abi3.so")
    return importlib.util.module_from_spec(spec)


@pytest.fixture(params=["pure", "native"])
def sdk(request):
    return SDK if request.param == "pure" else request.getfixturevalue("native_sdk")


@pytest.fixture
def start(tmp_path, sdk):
    """Starts an instance of `source`, which is `main.py`, and waits until it is ready."""
    agents = []

    def start(source="", handler="main.run", files=(), **options):
        for name, text in {"main.py": source, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text), "utf-8")
        agents.append(FakeAgent(tmp_path, handler, sdk=sdk, **options))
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
