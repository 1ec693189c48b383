"""The examples' functions, each in an instance. The workflow's part is played by hand."""

import codecs

import pytest
from fake_agent import SDK, FakeAgent

EXAMPLES = SDK.parents[1] / "examples"


@pytest.fixture(params=["plain", "windows"])
def read(request):
    if request.param == "plain":
        return lambda path: path.read_bytes()
    return lambda path: codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n")


def call(example, handler, **arguments):
    agent = FakeAgent(EXAMPLES / example, handler)
    try:
        agent.answer()
        return agent.call(**arguments)
    finally:
        agent.close()


def test_wordcount(read, tmp_path):
    (tmp_path / "text").write_bytes("Água, the water;\nthe stone.\n".encode())
    counts = call("wordcount", "words.count", text=read(tmp_path / "text"))
    assert counts == {"Água": 1, "the": 2, "water": 1, "stone": 1, "": 1}
    merged = call("wordcount", "words.merge", counts=[counts, {"": 2, "stone": 2}], top=2)
    assert merged == {"words": 10, "distinct": 5, "top": {"stone": 3, "the": 2}}


def test_traffic(read):
    files = [{"name": "notes.txt", "tallies": None}]
    for name, parser in [("access.log.1", "access_log"), ("cdn.csv", "csv_export")]:
        data = read(EXAMPLES / "traffic/logs" / name)
        chunks = call("traffic", f"{parser}.split", data=data, rows=25)
        assert len(chunks) == 2
        tallies = [call("traffic", f"{parser}.tally", chunk=chunk) for chunk in chunks]
        files.append({"name": name, "tallies": tallies})
    report = call("traffic", "summary.report", files=files, top=1)
    assert (report["requests"], report["unreadable_rows"]) == (79, 1)
    assert list(report["top_pages"]) == ["/maps"]
    assert report["skipped_files"] == ["notes.txt"]
