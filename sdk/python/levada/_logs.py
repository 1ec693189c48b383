"""Lets `logging.info` show, without importing `logging` for a function that does not."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def show_info() -> None:
    """Changes only the defaults, so a function's own set-up of logging still wins."""
    if "logging" in sys.modules:
        _lower_levels(sys.modules["logging"])
    else:
        sys.meta_path.insert(0, _Finder)


def _lower_levels(logging: Any) -> None:
    if logging.root.level == logging.WARNING and not logging.root.handlers:
        logging.root.setLevel(logging.INFO)
        logging.lastResort.setLevel(logging.INFO)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "logging":
            return None
        sys.meta_path.remove(cls)
        from importlib.util import find_spec

        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_lower(module: Any) -> None:
            execute(module)
            _lower_levels(module)

        spec.loader.exec_module = execute_and_lower
        return spec
