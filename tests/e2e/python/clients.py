import asyncio
import datetime

import numpy
import pytest

import levada


def test_values_errors_and_keys(levada_cluster):
    assert levada_cluster.run("echo", {"x": datetime.date(2020, 1, 2)}) == "2020-01-02"
    client = levada_cluster.client
    assert client.run("echo", {"x": b"\0\xff"}) == b"\0\xff"
    assert client.run("echo", {"x": numpy.arange(2)}).startswith(b"\x93NUMPY")
    assert client.start("echo", {"x": 1}, key="é").id == client.start("echo", {"x": 1}, key="é").id
    with pytest.raises(levada.RunFailed) as failed:
        client.run("echo", {"x": 0})
    assert (failed.value.type, failed.value.step) == ("ZeroDivisionError", "f")
    with pytest.raises(levada.RequestFailed, match="nothing"):
        client.run("nothing")


def test_signals_and_cancels(levada_cluster):
    run = levada_cluster.start("ask")
    with pytest.raises(TimeoutError):
        run.result(timeout=0.1)
    run.signal("answer", {"yes": True})
    assert run.result() == {"yes": True}
    run = levada_cluster.start("ask")
    run.cancel()
    with pytest.raises(levada.RunFailed, match="cancelled"):
        run.result()


def test_many_runs_at_once(levada_cluster):
    levada_cluster.deploy("echo")
    client = levada.AsyncClient(levada_cluster.url, levada_cluster.token)

    async def run_all():
        return await asyncio.gather(*(client.run("echo", {"x": n}) for n in range(1, 51)))

    assert asyncio.run(run_all()) == list(range(1, 51))
