"""Installs what the working directory's requirements or project name into TMPDIR/packages.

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


def find_uv() -> "str | None":
    uv = shutil.which("uv") or f"{TOOLS}/uv"
    return uv if runs(uv) else None


def with_uv(uv: str) -> "list[str]":
    for ours, pips in [("UV_INDEX_URL", "PIP_INDEX_URL"), ("SSL_CERT_FILE", "PIP_CERT")]:
        if pips in os.environ:
            os.environ.setdefault(ours, os.environ[pips])
    options = ["--compile-bytecode", "--link-mode=copy", "--color=never"]
    return [uv, "pip", "install", "--python", sys.executable, *options]


def with_pip() -> "list[str]":
    if importlib.util.find_spec("pip") is None:
        if not os.path.isdir(f"{TOOLS}/pip"):
            sys.exit(f"{sys.executable} has no pip, and there is no uv; install either")
        os.environ["PYTHONPATH"] = TOOLS
    options = ["--no-input", "--disable-pip-version-check", "--no-warn-conflicts"]
    return [sys.executable, "-m", "pip", "install", *options]


def run(*command: str) -> None:
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def for_project(scratch: str) -> "tuple[list[str], str]":
    """The installer and what it reads. Only uv knows its own lock and settings."""
    uv = find_uv()
    if uv is None:
        run(*with_pip(), "--quiet", "--target", f"{scratch}/uv", "uv")
        uv = f"{scratch}/uv/bin/uv"
    installer, listed = with_uv(uv), f"{scratch}/locked.txt"
    if not os.path.exists("uv.lock"):
        return installer, "pyproject.toml"
    only = ["--no-default-groups", "--no-emit-project", "--no-editable", "--no-hashes"]
    run(uv, "export", "--quiet", "--frozen", "--python", sys.executable, *only, "-o", listed)
    return installer, listed


def main() -> None:
    target = os.path.join(os.environ["TMPDIR"], "packages")
    os.umask(0o022)
    os.mkdir(target)
    os.environ.setdefault("PIP_ROOT_USER_ACTION", "ignore")
    if os.path.exists("requirements.txt"):
        uv = find_uv()
        installer, listed = with_uv(uv) if uv else with_pip(), "requirements.txt"
    else:
        installer, listed = for_project(os.environ["TMPDIR"])
    command = [*installer, "--quiet", "--target", target, "--requirement", listed]
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
