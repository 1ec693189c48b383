"""`call.py HANDLER STEP FOLDER [--pdb] [--save]` makes one call in the foreground.

The folder has the input, and gets a description of the result. With `--save` it gets the result's
bytes too.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def read_recorded(folder: Path) -> Any:
    """A run's arguments, as the API describes them, with each blob in a file."""
    from levada._pieces import Piece

    described = json.loads((folder / "arguments.json").read_bytes())
    for number, pointer in enumerate(described["blobs"]):
        holder: Any = described
        place: Any = "value"
        for key in pointer.split("/")[1:]:
            holder = holder[place]
            name = key.replace("~1", "/").replace("~0", "~")
            place = int(name) if isinstance(holder, list) else name
        form = {key: it for key, it in holder[place].items() if key not in ("$blob", "size")}
        holder[place] = Piece(memoryview((folder / str(number)).read_bytes()), form or None)
    return described["value"]


def read_input(folder: Path) -> Any:
    from levada._pieces import Piece

    if (folder / "arguments.json").exists():
        return read_recorded(folder)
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


def report(result: object, folder: Path, saves: bool) -> None:
    """Prints a plain result, and describes it in the folder as the API would."""
    from levada import _parts
    from levada._pieces import Piece

    pointers: list[str] = []

    def show(piece: Piece) -> dict[str, Any]:
        return {"size": _parts.length_of(piece.data), **(piece.format or {})}

    def describe(item: object, pointer: str) -> object:
        if isinstance(item, dict):
            return {
                key: describe(it, f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}")
                for key, it in item.items()
            }
        if isinstance(item, list):
            return [describe(it, f"{pointer}/{index}") for index, it in enumerate(item)]
        if not isinstance(item, Piece):
            return item
        number = str(len(pointers))
        pointers.append(pointer)
        if saves:
            (folder / number).write_bytes(_parts.bytes_of(item.data))
        return {"$blob": number, **show(item)}

    print(json.dumps(result, default=show, ensure_ascii=False))
    folder.mkdir()
    (folder / "described.json").write_text(json.dumps([describe(result, ""), pointers]))


def main(name: str, step: str, folder: str, *flags: str) -> None:
    import levada
    from levada import _annotations, _flaws, _loader, _rules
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
    report(_flaws.make_plain(result), Path(folder, "result"), "--save" in flags)


# multiprocessing imports the main file again in the processes that it spawns.
if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)))
    try:
        main(*sys.argv[1:])
    except Exception as error:
        from levada._report import trace_of

        print(trace_of(error).rstrip(), file=sys.stderr)
        if "--pdb" in sys.argv[4:]:
            import pdb

            pdb.post_mortem(error.__traceback__)
        sys.exit(1)
