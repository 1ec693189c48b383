"""Imports the handler from the workflow's folder."""

from __future__ import annotations

import os
import sys

from . import _logs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# The folder as a package, for a handler's module whose own name is taken.
_FOLDER_PACKAGE = "levada._folder"


def load(handler: str) -> Callable[..., object]:
    module_name, _, function_name = handler.rpartition(".")
    folder = os.environ["LEVADA_FOLDER"] = os.getcwd()
    roots = [folder]
    if os.path.isfile("pyproject.toml") and os.path.isdir("src"):
        roots.append(os.path.join(folder, "src"))
    _add_to_path(roots)
    _logs.show_info()
    sys.dont_write_bytecode = True
    os.environ.setdefault("PYTHONDONTWRITEBYTECODE", "1")

    import_name = module_name
    if any(_is_shadowed(module_name, root) for root in roots):
        import_name = f"{_FOLDER_PACKAGE}.{module_name}"
    __import__(import_name)

    module = sys.modules[import_name]
    if not hasattr(module, function_name):
        raise AttributeError(f"module {module_name!r} has no function {function_name!r}")
    function: Callable[..., object] = getattr(module, function_name)
    if not callable(function):
        raise TypeError(
            f"the handler {handler} is of type {type(function).__name__}, not a function"
        )
    return function


def _add_to_path(roots: list[str]) -> None:
    """After the standard library, so that a `json.py` breaks nothing; before installed packages."""
    sdk = sys.path.pop(0)
    packages = os.environ.get("LEVADA_PACKAGES", "")
    if packages in sys.path:
        sys.path.remove(packages)
    library = os.path.dirname(os.__file__)
    standard = [
        index
        for index, entry in enumerate(sys.path)
        if entry == library or entry.endswith("lib-dynload")
    ]
    after = standard[-1] + 1 if standard else len(sys.path)
    sys.path[after:after] = [*roots, sdk]
    if packages:
        import site

        sys.path.insert(after + len(roots) + 1, packages)
        site.addsitedir(packages)


def _is_shadowed(module_name: str, folder: str) -> bool:
    """Whether the module is in the folder, yet `import` would find another."""
    names = module_name.split(".")
    path = os.path.join(folder, *names)
    if not (os.path.isfile(path + ".py") or os.path.isfile(path + "/__init__.py")):
        return False
    if names[0] in sys.modules:
        return True
    top = os.path.join(folder, names[0])
    for finder in sys.meta_path:
        spec = finder.find_spec(names[0], None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec.origin != top + ".py" and top not in (spec.submodule_search_locations or ())
    return False
