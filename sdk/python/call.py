"""`call.py HANDLER STEP FOLDER` makes one call in the foreground, on the input in that folder."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def read_input(folder: Path) -> Any:
    from levada._pieces import Piece

    arguments = json.loads((folder / "input.json").read_bytes())
    if not isinstance(arguments, dict):
        sys.exit("the input must be a map of the function's arguments")
    for number, (name, file_name) in enumerate(json.loads((folder / "files.json").read_bytes())):
        data = Piece(memoryview((folder / str(number)).read_bytes()), None)
        if name.endswith("[]"):
            arguments.setdefault(name[:-2], []).append({"name": file_name, "data": data})
        else:
            arguments[name] = data
    return arguments


class Foreground:
    """Stands in for an instance's lane."""

    def __init__(self, step: str) -> None:
        self.held_for_call: list[object] = []
        self._step = step

    def context(self) -> object:
        import levada

        names = {"run_id": "local", "node": "local", "call_id": f"local.{self._step}"}
        return levada.Context(
            step=self._step, attempt=1, deadline=time.time() + 86400, cancelled=False, **names
        )

    def shared_buffer(self, size: int) -> None:
        return None


def main(name: str, step: str, folder: str) -> None:
    import levada
    from levada import _annotations, _flaws, _loader, _parts, _rules
    from levada._lane import COROUTINE

    def to_file(data: memoryview) -> Path:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(data)
        return Path(file.name)

    handler: Any = _loader.load(name)
    lane: Any = Foreground(step)
    levada._current_lane = lambda: lane
    rule = _annotations.rule_for_arguments(handler) or _rules.ANY
    result = handler(**_rules.convert_arguments(rule, read_input(Path(folder)), to_file))
    if type(result) is COROUTINE:
        from levada._coroutines import event_loop

        result = event_loop().run_until_complete(result)

    def show(piece: Any) -> object:
        return {"size": _parts.length_of(piece.data), **(piece.format or {})}

    print(json.dumps(_flaws.make_plain(result), default=show, ensure_ascii=False))


# multiprocessing imports the main file again in the processes that it spawns.
if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)))
    try:
        main(*sys.argv[1:])
    except Exception as error:
        from levada._report import trace_of

        sys.exit(trace_of(error).rstrip())
