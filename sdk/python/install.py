"""Installs the requirements.txt of the working directory into TMPDIR/packages.

A container may have the host's `uv` and `pip` in `TOOLS`, for an image with neither.
"""

import importlib.util
import os
import shutil
import subprocess
import sys

TOOLS = "/levada/tools"


def runs(program: str) -> bool:
    try:
        return subprocess.run([program, "--version"], capture_output=True).returncode == 0
    except OSError:
        return False


def installer() -> "list[str]":
    uv = shutil.which("uv") or f"{TOOLS}/uv"
    if runs(uv):
        for ours, pips in [("UV_INDEX_URL", "PIP_INDEX_URL"), ("SSL_CERT_FILE", "PIP_CERT")]:
            if pips in os.environ:
                os.environ.setdefault(ours, os.environ[pips])
        options = ["--compile-bytecode", "--link-mode=copy", "--color=never"]
        return [uv, "pip", "install", "--python", sys.executable, *options]
    if importlib.util.find_spec("pip") is None:
        if not os.path.isdir(f"{TOOLS}/pip"):
            sys.exit(f"{sys.executable} has no pip, and there is no uv; install either")
        os.environ["PYTHONPATH"] = TOOLS
    options = ["--no-input", "--disable-pip-version-check", "--no-warn-conflicts"]
    return [sys.executable, "-m", "pip", "install", *options]


def main() -> None:
    target = os.path.join(os.environ["TMPDIR"], "packages")
    os.umask(0o022)
    os.mkdir(target)
    os.environ.setdefault("PIP_ROOT_USER_ACTION", "ignore")
    command = [*installer(), "--quiet", "--target", target, "--requirement", "requirements.txt"]
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
