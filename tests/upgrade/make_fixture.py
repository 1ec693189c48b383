"""Makes the archive that `tests/e2e/upgrade.rs` opens, with the binary of commit 9d924c9.

    python3 tests/upgrade/make_fixture.py OLD_BINARY tests/upgrade/9d924c9.tar.gz

It needs `faketime`. The daemons run on 1 January 2026, so that wherever the test runs, their
certificates have expired, their sleeps are over and their schedules have missed firings.

The archive holds the data folders `controller` and `n0` as a `kill -9` left them, the `ledger` of
all calls until then, and `manifest.json`. Its keys and tokens were made for it, and guard nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

ADMIN_TOKEN = "the-token-of-these-tests"
MADE_AT = datetime(2026, 1, 1, tzinfo=timezone.utc)

# Each call appends `RUN NAME CALL_ID NONCE` to the ledger, and returns its nonce.
FUNCTIONS = """
import os, secrets, time
from pathlib import Path
import levada

FOLDER = Path(os.environ["LEDGER_DIR"])

def step(name, fails=False, data=None):
    context, nonce = levada.context(), secrets.token_hex(6)
    with open(FOLDER / "ledger", "a") as ledger:
        ledger.write(f"{context.run_id} {name} {context.call_id} {nonce}\\n")
    print("called", name)
    while (FOLDER / f"hold-{name}").exists():
        time.sleep(0.01)
    if fails or (FOLDER / f"fail-{name}").exists():
        raise ValueError(name)
    return nonce

def large(name):
    return step(name).encode() * 40_000

def about(name):
    step(name)
    return {"version": VERSION, "word": os.environ["WORD"]}
"""

HEADER = """
functions:
  step: {handler: main.step}
  large: {handler: main.large}
  about: {handler: main.about, secrets: [WORD]}
"""

WORKFLOWS = {
    "app": """
steps:
  - {call: about, with: {name: about}}
""",
    "files": """
steps:
  - {call: large, with: {name: large}}
""",
    "batch": """
durability: step
steps:
  - {call: large, with: {name: large}}
  - id: items
    foreach: [0, 1, 2]
    as: item
    steps:
      - {id: each, call: step, with: {name: "item${ item }"}}
  - id: turns
    loop: []
    as: done
    while: ${ size(done) < 2 }
    steps:
      - {id: turn, call: step, with: {name: "turn${ size(done) }"}}
      - value: ${ done + [turn] }
  - id: caught
    try:
      - {id: risky, call: step, with: {name: risky, fails: true}}
    catch:
      - {id: fallback, call: step, with: {name: fallback}}
  - sleep: 100ms
  - {id: rested, call: step, with: {name: rested}}
  - {id: last, call: step, with: {name: last, data: "${ large }"}}
  - {call: about, with: {name: about}}
output:
  large: ${ [size(large), string(large).substring(0, 12)] }
  nonces: ${ items + turns + [caught, rested, last] }
  version: ${ about.version }
""",
    "approval": """
durability: step
steps:
  - {id: order, call: step, with: {name: order}}
  - id: block
    try:
      - {id: charge, call: step, with: {name: charge}}
      - {id: check, call: step, with: {name: check}}
      - {id: first, wait: approve}
      - {id: pack, call: step, with: {name: pack}}
      - {id: second, wait: approve}
      - {id: label, wait: label}
      - {id: ship, call: step, with: {name: ship}}
      - value:
          nonces: ${ [order, charge, pack, ship] }
          signals: ${ [first, second, label] }
    finally:
      - {id: release, call: step, with: {name: release}}
""",
    "cleanup": """
durability: step
steps:
  - try:
      - {id: work, call: step, with: {name: work, fails: "${ input.fails }"}}
    finally:
      - {id: unlock, call: step, with: {name: unlock}}
      - {id: sweep, call: step, with: {name: sweep}}
      - {id: report, call: step, with: {name: report}}
""",
    "refund": """
durability: step
steps:
  - {id: order, call: step, with: {name: order}}
  - try:
      - {id: charge, call: step, with: {name: charge}}
      - {id: ship, call: step, with: {name: ship}}
      - value: ${ [order, charge, ship] }
    catch:
      - {id: refund, call: step, with: {name: refund}}
      - fail: ${ error }
""",
    "child": """
durability: step
steps:
  - {id: ask, call: step, with: {name: ask}}
  - {id: answer, wait: answer}
  - {id: thank, call: step, with: {name: thank}}
output: ${ [input.from, ask, answer, thank] }
""",
    "parent": """
durability: step
steps:
  - {id: before, call: step, with: {name: before}}
  - {id: child, workflow: child, with: {from: "${ before }"}}
  - {id: after, call: step, with: {name: after}}
output: ${ child + [after] }
""",
    "nap": """
durability: step
steps:
  - {id: before, call: step, with: {name: before}}
  - sleep: 1d
  - {id: after, call: step, with: {name: after}}
output: ${ [before, after] }
""",
    "pair": """
durability: run
steps:
  - {id: one, call: step, with: {name: one}}
  - {id: two, call: step, with: {name: two}}
output: ${ [input, one, two] }
""",
    "guarded": """
steps:
  - try:
      - {id: lock, call: step, with: {name: lock}}
      - {id: edit, call: step, with: {name: edit}}
      - value: ${ [lock, edit] }
    finally:
      - {id: unlock, call: step, with: {name: unlock}}
""",
    "tick": """
schedules: [{cron: "*/2 * * * * *"}]
steps:
  - value: ${ run.scheduled_at }
""",
}


def free_address() -> str:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(OSError):
            if condition():
                return
        if time.monotonic() > deadline:
            raise TimeoutError("the old binary did not get that far")
        time.sleep(0.05)


class Cluster:
    """A controller and one agent of the old binary, with their data in `folder`."""

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        self.controller, self.agent = free_address(), free_address()
        self.clock_offset = f"{int(MADE_AT.timestamp() - time.time()):+d}"
        self.daemons: list[subprocess.Popen[bytes]] = []
        self.env = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "LEDGER_DIR": str(folder),
            "LEVADA_TOKEN": ADMIN_TOKEN,
            "LEVADA_URL": f"http://{self.controller}",
            "XDG_CONFIG_HOME": str(folder / "config"),
        }

    def start(self) -> None:
        self.spawn(f"controller --data-dir controller --listen {self.controller}")
        wait_until(lambda: urllib.request.urlopen(f"http://{self.controller}/readyz"))
        join = self.levada("token create --role join")
        self.spawn(
            f"agent --runtime process --name n0 --data-dir n0 --listen {self.agent} --join {join}"
        )
        wait_until(lambda: urllib.request.urlopen(f"http://{self.agent}/readyz"))
        wait_until(lambda: self.get("/v1/nodes")["nodes"][0]["status"] == "up")

    def spawn(self, arguments: str) -> None:
        command = ["faketime", "-f", self.clock_offset, str(self.binary), *arguments.split()]
        self.daemons.append(
            subprocess.Popen(command, cwd=self.folder, env=self.env, start_new_session=True)
        )

    def kill(self) -> None:
        while self.daemons:
            daemon = self.daemons.pop()
            os.killpg(daemon.pid, signal.SIGKILL)
            daemon.wait()
        # The instances end when they notice that their agent has gone.
        time.sleep(1)

    def levada(self, arguments: str, stdin: str = "") -> str:
        command = [str(self.binary), *arguments.split()]
        return subprocess.check_output(
            command, cwd=self.folder, env=self.env, input=stdin, text=True
        ).strip()

    def request(self, path: str, body: bytes | None, key: str | None = None) -> Any:
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", "Content-Type": "application/json"}
        if key:
            headers["Idempotency-Key"] = key
        request = urllib.request.Request(f"http://{self.agent}{path}", body, headers)
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)

    def get(self, path: str) -> Any:
        return self.request(path, None)

    def post(self, path: str, body: object = None, key: str | None = None) -> Any:
        return self.request(path, json.dumps(body).encode(), key)

    def deploy(self, name: str, version: int = 1) -> None:
        source = self.folder / "sources" / name
        source.mkdir(parents=True, exist_ok=True)
        (source / "levada.yaml").write_text(f"name: {name}{HEADER}{WORKFLOWS[name]}")
        (source / "main.py").write_text(f"VERSION = {version}{FUNCTIONS}")
        self.levada(f"deploy sources/{name}")

    def start_run(self, workflow: str, body: object = None, key: str | None = None) -> str:
        return str(self.post(f"/v1/workflows/{workflow}/runs", body, key)["id"])

    def wait_for_end(self, run: str, status: str) -> str:
        ended = self.get(f"/v1/runs/{run}?wait=true")
        assert ended["status"] == status, ended
        return run

    def ledger(self) -> list[str]:
        return (self.folder / "ledger").read_text().splitlines()

    def wait_for_call(self, run: str, name: str) -> str:
        wait_until(lambda: any(line.startswith(f"{run} {name} ") for line in self.ledger()))
        return run

    def fail_at(self, name: str, workflow: str, body: object = None, redrives: int = 0) -> str:
        """Makes a run that fails at the call `name`, as does each of its redrives."""
        flag = self.folder / f"fail-{name}"
        flag.touch()
        run = self.wait_for_end(self.start_run(workflow, body), "failed")
        for _ in range(redrives):
            self.post(f"/v1/runs/{run}/redrive")
            self.wait_for_end(run, "failed")
        flag.unlink()
        return run


def make_ended_runs(cluster: Cluster) -> dict[str, str]:
    cancelled = cluster.wait_for_call(cluster.start_run("child", {"from": None}), "ask")
    # Its call must be on record before the cancel.
    time.sleep(0.5)
    cluster.post(f"/v1/runs/{cancelled}/cancel")
    return {
        "keyed": cluster.wait_for_end(cluster.start_run("app", {"n": 7}, "order-7"), "succeeded"),
        "large": cluster.wait_for_end(cluster.start_run("files"), "succeeded"),
        "cancelled": cancelled,
        "batch": cluster.fail_at("last", "batch"),
        "refunded": cluster.fail_at("ship", "refund", redrives=1),
        "redriven": cluster.fail_at("two", "pair", "kept input", redrives=1),
        "guarded": cluster.fail_at("edit", "guarded"),
    }


def make_unfinished_runs(cluster: Cluster) -> dict[str, str]:
    runs = {
        "waiting": cluster.start_run("approval", None, "order-8"),
        "asleep": cluster.wait_for_call(cluster.start_run("nap"), "before"),
    }
    cluster.wait_for_call(runs["waiting"], "check")
    # That call must have returned before the next run's is made to fail.
    time.sleep(0.5)
    runs["waiting after a redrive"] = cluster.fail_at("check", "approval")
    cluster.post(f"/v1/runs/{runs['waiting after a redrive']}/redrive")
    for run in runs["waiting"], runs["waiting after a redrive"]:
        cluster.post(f"/v1/runs/{run}/signals/approve", "taken", "first-approval")
        cluster.post(f"/v1/runs/{run}/signals/label", "queued")
        cluster.wait_for_call(run, "pack")

    runs["parent"] = cluster.start_run("parent")
    children = f"/v1/runs?parent={runs['parent']}"
    wait_until(lambda: cluster.get(children)["runs"])
    runs["child"] = cluster.wait_for_call(cluster.get(children)["runs"][0]["id"], "ask")

    for name in "sweep", "two":
        (cluster.folder / f"hold-{name}").touch()
    for label, fails in ("in finally", False), ("in finally after a failure", True):
        runs[label] = cluster.wait_for_call(cluster.start_run("cleanup", {"fails": fails}), "sweep")
    runs["in a call"] = cluster.wait_for_call(cluster.start_run("pair", "kept input"), "two")
    return runs


def fill(cluster: Cluster) -> dict[str, Any]:
    """Uses the cluster, and returns the manifest of what it then holds."""
    cluster.levada("secret set WORD", "sesame")
    cluster.levada("secret set UNUSED", "never fetched by the agent")
    for name in WORKFLOWS:
        cluster.deploy(name)
    roles = {"read": "read", "invoke": "invoke --workflow app", "hook": "hook --workflow app"}
    tokens = {name: cluster.levada(f"token create --role {role}") for name, role in roles.items()}
    tokens["revoked"] = cluster.levada("token create --role read")
    cluster.levada(f"token revoke {tokens['revoked']}")

    ended, unfinished = make_ended_runs(cluster), make_unfinished_runs(cluster)
    # The failed `batch` and the waiting `approval` runs are left on versions that are not active.
    for name in "app", "batch", "approval":
        cluster.deploy(name, version=2)
    # Steps and logs reach the disk a little later than runs.
    time.sleep(3)
    paths = [f"/v1/runs/{run}{part}" for run in ended.values() for part in ("", "/steps", "/logs")]
    return {
        "runs": {**ended, **unfinished},
        "tokens": tokens,
        "answers": {path: cluster.get(path) for path in [*paths, "/v1/workflows", "/v1/secrets"]},
        "firings": cluster.get("/v1/runs?workflow=tick&status=succeeded")["runs"],
    }


def finish(cluster: Cluster, runs: dict[str, str]) -> list[str]:
    """Lets the old binary end the unfinished runs, and returns the calls that it made for that."""
    before = len(cluster.ledger())
    for flag in cluster.folder.glob("hold-*"):
        flag.unlink()
    cluster.clock_offset = f"{int(cluster.clock_offset) + 2 * 24 * 3600:+d}"
    cluster.start()
    for label in "waiting", "waiting after a redrive":
        cluster.post(f"/v1/runs/{runs[label]}/signals/approve", "sent")
    cluster.post(f"/v1/runs/{runs['child']}/signals/answer", "sent")
    for run in runs.values():
        cluster.get(f"/v1/runs/{run}?wait=true")
    return cluster.ledger()[before:]


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    entry.mtime = int(MADE_AT.timestamp())
    return entry


def main(binary: Path, archive: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="levada-fixture-", dir="/tmp") as temporary:
        folder = Path(temporary)
        kept = folder / "kept"
        cluster = Cluster(binary.resolve(), folder)
        try:
            cluster.start()
            manifest = fill(cluster)
            cluster.kill()
            for name in "controller", "n0":
                shutil.copytree(folder / name, kept / name, ignore=shutil.ignore_patterns("work"))
            shutil.copy(folder / "ledger", kept)
            manifest["later_calls"] = finish(cluster, manifest["runs"])
        finally:
            cluster.kill()
        (kept / "manifest.json").write_text(json.dumps(manifest, indent=1))
        with tarfile.open(archive, "w:gz") as tar:
            for path in sorted(kept.iterdir()):
                tar.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
