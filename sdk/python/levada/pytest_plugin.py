"""The pytest fixture `levada_cluster`."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ._client import Client, Run

_START_SECONDS = 60


class Cluster:
    """A private `levada dev`. What its functions print shows in a failed test's report."""

    def __init__(self, home: Path) -> None:
        binary = shutil.which("levada")
        if binary is None:
            pytest.fail("the fixture levada_cluster needs `levada` on PATH", pytrace=False)
        self._binary, self.token = binary, secrets.token_hex(24)
        # Functions run in the Python of the tests, and the user's own login is left alone.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        self._env = {
            **os.environ,
            "PATH": path,
            "XDG_CONFIG_HOME": str(home),
            "LEVADA_TOKEN": self.token,
        }
        self._env.pop("LEVADA_URL", None)
        with open(home / "log", "ab") as log:
            command = [binary, "dev", "--listen", "127.0.0.1:0"]
            self._process = subprocess.Popen(
                command, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._log, self._shown = home / "log", 0
        self.url = self._env["LEVADA_URL"] = self._wait_until_ready()
        self.client = Client(self.url, self.token)

    def deploy(self, folder: str | os.PathLike[str]) -> str:
        """Gives the workflow's name."""
        return self._levada("deploy", os.fspath(folder)).split()[0]

    def start(self, folder: str | os.PathLike[str], input: object = None) -> Run:
        return self.client.start(self.deploy(folder), input)

    def run(self, folder: str | os.PathLike[str], input: object = None) -> Any:
        """Gives the run's output, or raises `levada.RunFailed`."""
        try:
            return self.start(folder, input).result()
        finally:
            print(self._news(), end="", file=sys.stderr)

    def set_secret(self, name: str, value: str) -> None:
        self._levada("secret", "set", name, stdin=value)

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _levada(self, *arguments: str, stdin: str = "") -> str:
        command = [self._binary, *arguments]
        ended = subprocess.run(command, env=self._env, input=stdin, capture_output=True, text=True)
        if ended.returncode:
            pytest.fail(ended.stderr, pytrace=False)
        return ended.stdout

    def _news(self) -> str:
        with open(self._log, "rb") as log:
            log.seek(self._shown)
            text, self._shown = log.read(), log.tell()
        return text.decode(errors="replace")

    def _wait_until_ready(self) -> str:
        said, deadline = "", time.monotonic() + _START_SECONDS
        while not (ready := re.search(r"Ready at (\S+);", said := said + self._news())):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(f"`levada dev` did not start:\n{said}", pytrace=False)
            time.sleep(0.02)
        return ready[1]


@pytest.fixture(scope="session")
def levada_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    cluster = Cluster(tmp_path_factory.mktemp("levada"))
    yield cluster
    cluster.stop()
