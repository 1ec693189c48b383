"""Upgrades a cluster under load as the manual says, and checks every run that it acknowledged.

python3 tests/upgrade/node_by_node.py OLD_BINARY NEW_BINARY
"""

import http.client
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

TOKEN = "a" * 48
NODES = ["n0", "n1", "n2"]
FUNCTIONS = "functions: {f: {handler: main.f, avoid: [g]}, g: {handler: main.f}}\n"


def calls(first, count):
    step = "- {{id: s{0}, call: {1}, with: {{n: '${{ s{2} }}'}}}}\n"
    return "".join(step.format(n, "fg"[n % 2], n - 1) for n in range(first, first + count))


START = "steps:\n- {id: s0, value: '${ input }'}\n"
# Each has what its calls add to the input. The long one's plan is too large for the description.
WORKFLOWS = {
    "quick": (START + calls(1, 4), 4),
    "long": (START + calls(1, 120), 120),
    "sleepy": ("durability: step\n" + START + calls(1, 2) + "- sleep: 15s\n" + calls(3, 2), 4),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(what, is_done):
    deadline = time.monotonic() + 90
    while not is_done():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.ports = {name: free_port() for name in ["controller", *NODES]}
        url = f"http://127.0.0.1:{self.ports['controller']}"
        self.env = {**os.environ, "LEVADA_TOKEN": TOKEN, "LEVADA_URL": url}

    def start(self, binary, name, *flags):
        kind = ["agent", "--name", name, "--runtime", "process"] if name in NODES else [name]
        place = ["--data-dir", self.folder / name, "--listen", f"127.0.0.1:{self.ports[name]}"]
        self.processes[name] = subprocess.Popen([binary, *kind, *place, *flags], env=self.env)
        until(f"{name} to be ready", lambda: self.ask(name, "GET", "/readyz")[0] == 200)
        if name in NODES:
            until(f"{name} to be up", lambda: self.status(name) == "up")

    def stop(self, name):
        self.processes[name].terminate()
        self.processes.pop(name).wait(90)

    def status(self, name):
        nodes = json.loads(self.ask("controller", "GET", "/v1/nodes")[1])["nodes"]
        return next(node["status"] for node in nodes if node["name"] == name)

    def ask(self, name, method, path, body=None, key=None):
        headers = {"Authorization": f"Bearer {TOKEN}", **({"Idempotency-Key": key} if key else {})}
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[name], timeout=60)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException):
            return None, b""
        finally:
            connection.close()


def offer_runs(cluster, node, is_over, acknowledged, statuses):
    for number, workflow in enumerate(itertools.cycle(WORKFLOWS)):
        if is_over.wait(0.05):
            return
        key = f"{node}-{number}" if number % 2 else None
        status, body = cluster.ask(node, "POST", f"/v1/workflows/{workflow}/runs", str(number), key)
        statuses.append(status)
        if status in (200, 202):
            acknowledged.append((json.loads(body)["id"], workflow, number, key))


def upgrade(cluster, old, new):
    cluster.start(old, "controller")
    join = json.loads(cluster.ask("controller", "POST", "/v1/tokens", '{"role":"join"}')[1])
    for node in NODES:
        cluster.start(old, node, "--join", join["token"])
    for name, (steps, _) in WORKFLOWS.items():
        folder = cluster.folder / name
        folder.mkdir()
        (folder / "levada.yaml").write_text(f"name: {name}\n{FUNCTIONS}{steps}")
        (folder / "main.py").write_text("def f(n): return n + 1")
        subprocess.run([old, "deploy", folder], env=cluster.env, check=True)

    is_over, acknowledged, statuses = threading.Event(), [], []
    for node in NODES:
        arguments = (cluster, node, is_over, acknowledged, statuses)
        threading.Thread(target=offer_runs, args=arguments, daemon=True).start()
    for name in ["controller", *NODES]:
        time.sleep(10)
        print(f"upgrading {name}, after {len(acknowledged)} runs", flush=True)
        cluster.stop(name)
        cluster.start(new, name)
    time.sleep(10)
    is_over.set()

    for id, workflow, number, key in list(acknowledged):
        run = json.loads(cluster.ask("n0", "GET", f"/v1/runs/{id}?wait=true")[1])
        assert run.get("output") == number + WORKFLOWS[workflow][1], run
        if key:
            again = cluster.ask("n1", "POST", f"/v1/workflows/{workflow}/runs", str(number), key)
            assert json.loads(again[1]).get("id") == id, (key, again)
    print(f"all {len(acknowledged)} runs are right; the answers were {dict(Counter(statuses))}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            upgrade(cluster, *sys.argv[1:])
        finally:
            for name in list(cluster.processes):
                cluster.stop(name)


if __name__ == "__main__":
    main()
