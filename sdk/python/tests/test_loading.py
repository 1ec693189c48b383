import subprocess
import sys

import pytest
from fake_agent import Raised

WHERE = "def run(): return __file__"


@pytest.mark.parametrize(
    "file",
    ["my-file", "pkg/mod", "json", "random", "os", "time", "mmap", "email/utils", "levada", "boot"],
)
def test_the_handler_comes_from_the_folder(start, tmp_path, file):
    agent = start(handler=f"{file.replace('/', '.')}.run", files={f"{file}.py": WHERE})
    assert agent.call() == str(tmp_path / f"{file}.py")
    assert list(tmp_path.rglob("__pycache__")) == []


def test_a_handler_imports_its_neighbours_before_installed_packages(start):
    files = {
        "pkg/__init__.py": "",
        "pkg/mod.py": "import pytest\nfrom . import near\ndef run(): return near.X + pytest.X",
        "pkg/near.py": "X = 1",
        "pytest.py": "X = 2",
    }
    assert start(handler="pkg.mod.run", files=files).call() == 3


def test_files_with_standard_names_break_nothing(start):
    names = ["json", "traceback", "asyncio", "pathlib", "types", "inspect", "token", "select"]
    source = """
        import json
        async def run(data: "Path"):
            raise ValueError(json.dumps(data.read_text()))
    """
    files = {**{f"{name}.py": "raise SystemExit(9)" for name in names}, "json.py": source}
    with pytest.raises(Raised, match='ValueError: "a"'):
        start(handler="json.run", files=files).call(data=b"a")


@pytest.mark.parametrize(
    ("source", "kind", "text"),
    [
        ("import absent", "ModuleNotFoundError", 'main.py", line 1'),
        ("def run(:", "SyntaxError", "def run(:"),
        ("", "AttributeError", "module 'main' has no function 'run'"),
        ("run = 3", "TypeError", "main.run is of type int"),
        ("import levada; levada.context()", "RuntimeError", "only during a call"),
    ],
)
def test_a_failure_to_load_is_raised_and_ends_the_instance(start, source, kind, text):
    with pytest.raises(Raised) as raised:
        start(source)
    assert raised.value.types[0] == kind
    assert text in raised.value.trace
    assert "importlib" not in raised.value.trace
    assert start.agents[0].wait() == 1


def test_a_small_call_imports_little(start):
    code = "import sys; print(*sys.modules)"
    bare = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    loaded = start("import sys\ndef run(): return list(sys.modules)").call()
    added = {name for name in set(loaded) - set(bare) if not name.startswith(("levada", "_"))}
    assert added <= {"main", "faulthandler", "fcntl", "gc", "mmap", "resource", "select", "time"}
