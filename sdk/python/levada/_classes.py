"""Rules for the classes that travel as plain JSON, and for arrays and tables."""

from __future__ import annotations

import importlib
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._pieces import Piece
from ._rules import ANY, Made, Misfit, Rule, apply_at, as_returned

if TYPE_CHECKING:
    from ._rules import ToFile

_SCALARS = (str, int, float, bool)


def standard(name: str) -> Rule:
    """The rule for a class of `datetime`, `decimal` or `uuid`."""
    module = {"Decimal": "decimal", "UUID": "uuid"}.get(name, "datetime")
    kind = getattr(importlib.import_module(module), name)
    if name == "timedelta":
        return Made("a number of seconds", (int, float), lambda seconds: kind(seconds=seconds))
    if name == "Decimal":
        return Made("a Decimal", (str, int, float), lambda number: kind(str(number)))
    if name == "UUID":
        return Made("a UUID", (str,), kind)
    return Made(f"a {name}", (str,), lambda text: kind.fromisoformat(_portable(text)))


def _portable(text: str) -> str:
    """Before 3.11, Python reads only the forms of ISO 8601 that it writes."""
    text = re.sub(r"(?<=:\d\d\.)\d+", lambda digits: digits[0].ljust(6, "0")[:6], text)
    return text[:-1] + "+00:00" if text.endswith(("Z", "z")) else text


def enumeration(kind: Any) -> Rule:
    def member(value: object) -> object:
        try:
            return kind(value)
        except ValueError:
            from ._flaws import make_plain

            # A member's value may itself have travelled as a list or as text.
            for candidate in kind:
                if make_plain(candidate) == value:
                    return candidate
            raise

    return Made(f"a {kind.__name__}", (*_SCALARS, list, dict), member)


def key(rule: Rule) -> Rule | None:
    """The rule for a map's keys, which all travel as text. None if they stay so."""
    if not rule.changes_json and (str in rule.takes or not rule.takes):
        return None

    def convert(text: str) -> object:
        try:
            if str in rule.takes:
                return rule.apply(text, None)
        except Misfit:
            pass
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        return rule.apply(value, None)

    return Made(rule.name, (str,), convert)


def array() -> Rule:
    def convert(value: Any) -> object:
        from ._arrays import read_array

        if isinstance(value, Piece):
            return read_array(value)
        made = importlib.import_module("numpy").asarray(as_returned(value))
        if made.dtype.hasobject:
            raise ValueError("its items are not all numbers or all strings")
        return made

    return Made("an array", (Piece, list, int, float, bool), convert)


def table(kind: str | None) -> Rule:
    def convert(piece: Piece) -> object:
        from ._tables import read_table

        return read_table(piece, kind or (piece.format or {}).get("table", "pandas"))

    return Made("a table", (Piece,), convert)


class _Class(Rule):
    """Its fields' rules are made at its first use, since a class may hold itself."""

    takes: tuple[type, ...] = (dict,)
    is_strict = changes_json = True

    def __init__(self, kind: Any, read_fields: Callable[[], dict[str, Rule]]) -> None:
        self.name = f"a{'n' * (kind.__name__[0] in 'AEIO')} {kind.__name__}"
        self._kind = kind
        self._read_fields = read_fields
        self._fields: dict[str, Rule] | None = None

    def _rule(self, name: str) -> Rule:
        if self._fields is None:
            self._fields = self._read_fields()
        return self._fields.get(name, ANY)


class Dataclass(_Class):
    def __init__(self, kind: Any, read_fields: Callable[[], dict[str, Rule]]) -> None:
        super().__init__(kind, read_fields)
        self._own = importlib.import_module("dataclasses").fields(kind)
        self.field_names = frozenset(field.name for field in self._own)

    def convert(self, value: dict[str, Any], to_file: ToFile) -> Any:
        given, later = {}, []
        for field in self._own:
            if (name := field.name) in value:
                item = apply_at(name, self._rule(name), value[name], to_file)
                if field.init:
                    given[name] = item
                else:
                    later.append((name, item))
        made = self._kind(**given)
        for name, item in later:
            object.__setattr__(made, name, item)
        return made


class NamedTuple(_Class):
    takes = (list, dict)

    def convert(self, value: Any, to_file: ToFile) -> Any:
        names = self._kind._fields
        if type(value) is list and len(value) > len(names):
            raise ValueError(f"it has {len(value)} items, not {len(names)}")
        items = value.items() if type(value) is dict else zip(names, value)
        return self._kind(
            **{name: apply_at(name, self._rule(name), it, to_file) for name, it in items}
        )


class Model(_Class):
    """pydantic converts all but bytes, arrays and tables."""

    def __init__(self, kind: Any, read_fields: Callable[[], dict[str, Rule]]) -> None:
        super().__init__(kind, read_fields)
        self.field_names = frozenset(
            kind.model_fields if hasattr(kind, "model_fields") else kind.__fields__
        )
        if getattr(kind, "__pydantic_root_model__", False):
            self.takes = (*_SCALARS, list, dict, Piece)

    def convert(self, value: Any, to_file: ToFile) -> Any:
        from ._models import load

        if to_file and type(value) is dict:
            value = {
                name: apply_at(name, self._rule(name), item, to_file) if _has_piece(item) else item
                for name, item in value.items()
            }
        elif to_file:
            value = as_returned(value)
        try:
            return load(self._kind, value)
        except ValueError as error:
            first: Any = (
                error.errors()[0] if hasattr(error, "errors") else {"loc": (), "msg": error}
            )
            raise Misfit(
                f"it does not fit {self._kind.__name__}: {first['msg']}", first["loc"]
            ) from error


def _has_piece(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return type(value) is Piece or any(map(_has_piece, items))
