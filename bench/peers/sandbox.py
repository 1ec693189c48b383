"""The only way that the benchmark starts a peer: `sandbox.py SCRIPT ARGUMENT...`.

On start-up Ray queries cloud metadata addresses and searches for an outward route. So it gets
settings that stop both, a network namespace with loopback alone, and a PID namespace, whose end
takes every daemon with it. Exits with 77, and starts nothing, if the namespaces cannot be made.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

UNAVAILABLE = 77
LIMIT_SECONDS = 150
BOOTSTRAP_NAME = "ray_bootstrap_config.yaml"
BOOTSTRAP_TEXT = "provider: {type: local}\n"
SETTINGS = {
    "BASELINE_ISOLATED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# The closing `exit` keeps the shell from replacing itself, so it stays as PID 1.
INIT = 'set -e; ip link set lo up; "$@"; exit'
ENTER = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
ENTER += ["sh", "-c", INIT, "init"]


def is_inside() -> bool:
    """Whether this process has the sandbox's settings, its PID 1 and no route to anywhere."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return (
        SETTINGS.items() <= os.environ.items()
        and Path.home().joinpath(BOOTSTRAP_NAME).is_file()
        and os.getppid() == 1
        and not routes
    )


def require() -> None:
    if not is_inside():
        sys.exit("refusing to start a peer outside its sandbox: run sandbox.py")


def obstacle() -> str:
    """Why the namespaces cannot be made here; empty if they can."""
    try:
        trial = subprocess.run([*ENTER, "true"], capture_output=True, text=True, check=False)
    except OSError as error:
        return str(error)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else ""


def main() -> int:
    if reason := obstacle():
        print(reason, file=sys.stderr)
        return UNAVAILABLE
    script = Path(__file__).with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / BOOTSTRAP_NAME).write_text(BOOTSTRAP_TEXT)
        return subprocess.run(
            [*ENTER, sys.executable, str(script), *sys.argv[2:]],
            env={
                **os.environ,
                **SETTINGS,
                "HOME": scratch,
                "RAY_TMPDIR": scratch,
                "TMPDIR": scratch,
            },
            timeout=LIMIT_SECONDS,
            check=False,
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
