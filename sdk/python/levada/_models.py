"""Dataclasses, and pydantic's models of its versions 1 and 2."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

_JSON = (str, int, float, bytes, type(None))


def dataclass_writer(kind: Any) -> Callable[[Any], object]:
    fields = sys.modules["dataclasses"].fields(kind)
    names, given = [it.name for it in fields], [it.name for it in fields if it.init]
    runs_code = hasattr(kind, "__post_init__") or hasattr(kind, "__pydantic_validator__")

    def rebuild(values: dict[str, Any]) -> dict[str, Any]:
        again = kind(**values)
        return {name: getattr(again, name) for name in values}

    def write(item: Any) -> object:
        if runs_code:
            _check_rebuilding(kind, {name: getattr(item, name) for name in given}, rebuild)
        return {name: getattr(item, name) for name in names}

    return write


def _check_rebuilding(kind: type, values: Any, rebuild: Callable[[Any], Any]) -> None:
    """Refuses an object that would arrive changed, since its class's own code runs again then."""
    try:
        again = rebuild(copy.deepcopy(values))
        changed = [name for name in values if _differ(values[name], again[name])]
    except Exception:  # Whoever takes it as that class gets this error.
        return
    if changed:
        raise ValueError(
            f"making a {kind.__name__} of these fields changes `{changed[0]}` again, so it would "
            "not arrive equal; do that change outside the class"
        )


def _differ(left: Any, right: Any) -> bool:
    """False for what has no plain equality, such as an array."""
    kind: Any = type(left)
    return kind.__eq__ is not object.__eq__ and (left != right) is True


@lru_cache(maxsize=1000)
def _has_validators(kind: Any) -> bool:
    return "'function-" in repr(kind.__pydantic_core_schema__)


def dump(model: Any, is_known: Callable[[type], bool]) -> object:
    """Its fields. What Levada has no form for, such as a URL, is written as pydantic would."""

    def convert(item: Any) -> object:
        if isinstance(item, dict):
            return {key: convert(value) for key, value in item.items()}
        if isinstance(item, (list, tuple)):
            return [convert(value) for value in item]
        if isinstance(item, _JSON) or is_known(type(item)):
            return item
        if hasattr(item, "get_secret_value"):
            raise TypeError(f"it holds a {type(item).__name__}, which would arrive as stars")
        if hasattr(model, "model_dump"):
            return sys.modules["pydantic_core"].to_jsonable_python(item)
        return model.__json_encoder__(item)

    if hasattr(model, "model_dump"):
        kind: Any = type(model)
        options = {"by_alias": not _takes_names(model), "round_trip": True}
        fields = model.model_dump(**options)
        if _has_validators(kind):
            _check_rebuilding(kind, fields, lambda it: load(kind, it).model_dump(**options))
        return convert(fields)
    return convert(model.dict(by_alias=True))


def load(kind: Any, value: object) -> Any:
    """Raises pydantic's `ValidationError`, which is a `ValueError`."""
    if not hasattr(kind, "model_validate"):
        return kind.parse_obj(value)
    names = {"by_name": True, "by_alias": True} if _takes_names(kind) else {}
    # Dates and the like have travelled as text, which a strict model would refuse.
    return kind.model_validate(value, strict=False, **names)


def _takes_names(model: Any) -> bool:
    """Whether this pydantic can read a field that has an alias by its own name."""
    return "by_name" in model.model_validate.__code__.co_varnames
