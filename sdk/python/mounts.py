"""`mounts.py [KIND FROM AT]... -- COMMAND...` runs a command that sees each FROM at its AT.

A KIND is `file`, or for a volume `rw` or `ro`.

No mount point is made on the host. In a mount namespace of its own it builds a new root, in which
each folder on the way to an AT is a fresh one that holds mounts of all that the real one does.
"""

from __future__ import annotations

import ctypes
import os
import sys

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_UNBINDABLE, MS_PRIVATE, MS_SLAVE = 1 << 12, 1 << 14, 1 << 17, 1 << 18, 1 << 19
SYS_MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int, what: str) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def mount(source: str, target: str, flags: int, kind: bytes | None = None) -> None:
    paths = os.fsencode(source), os.fsencode(target)
    check(libc.mount(*paths, kind, ctypes.c_ulong(flags), None), target)


def protect(path: str) -> None:
    """Makes a mount read-only, with all below it. What the host mounts there later stays out."""
    attributes = (ctypes.c_uint64 * 4)(MOUNT_ATTR_RDONLY, 0, MS_PRIVATE)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    name = os.fsencode(path)
    check(libc.syscall(SYS_MOUNT_SETATTR, AT_FDCWD, name, AT_RECURSIVE, attributes, size), path)


def enter_namespace() -> None:
    user, group = os.getuid(), os.getgid()
    if libc.unshare(CLONE_NEWNS) != 0:
        check(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "a mount namespace")
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    mount("none", "/", MS_REC | MS_SLAVE)


def bind(source: str, target: str) -> None:
    if os.path.isdir(source):
        os.mkdir(target)
    else:
        os.close(os.open(target, os.O_CREAT | os.O_WRONLY))
    mount(source, target, MS_BIND | MS_REC)


def fill(root: str, folder: str, placed: dict[str, str]) -> None:
    """`folder` ends with a slash."""
    changed = {at[len(folder) :].split("/")[0] for at in placed if at.startswith(folder)}
    can_list = os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK)
    for name in changed.union(os.listdir(folder) if can_list else ()):
        path = folder + name
        if path in placed:
            bind(placed[path], root + path)
        elif name in changed:
            os.mkdir(root + path)
            fill(root, path + "/", placed)
        elif os.path.islink(path):
            os.symlink(os.readlink(path), root + path)
        else:
            bind(path, root + path)


def place(placed: dict[str, str]) -> None:
    root, working_dir = os.environ["TMPDIR"], os.getcwd()
    mount("tmpfs", root, 0, b"tmpfs")
    # So the new root shows what lies under this mount, and not itself.
    mount("none", root, MS_UNBINDABLE)
    fill(root, "/", placed)
    os.chroot(root)
    os.chdir(working_dir)


def main() -> None:
    end = sys.argv.index("--")
    words, command = sys.argv[1:end], sys.argv[end + 1 :]
    paths = [os.path.realpath(at) for at in words[2::3]]
    kinds, placed = dict(zip(paths, words[::3])), dict(zip(paths, words[1::3]))
    # A long path to the socket goes through the agent's descriptors, which a user namespace hides.
    folder, name = os.path.split(os.environ["LEVADA_SOCKET"])
    if folder.startswith("/proc/"):
        descriptor = os.open(folder, os.O_PATH)
        os.set_inheritable(descriptor, True)
        os.environ["LEVADA_SOCKET"] = f"/proc/self/fd/{descriptor}/{name}"
    try:
        enter_namespace()
    except OSError as error:
        print(f"levada: this host cannot place {', '.join(placed)}: {error}", file=sys.stderr)
        # Without its volume, a function would read or write the wrong folder.
        if any(kind != "file" for kind in kinds.values()):
            sys.exit(1)
    else:
        place(placed)
        for path, kind in kinds.items():
            if kind == "ro":
                protect(path)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
