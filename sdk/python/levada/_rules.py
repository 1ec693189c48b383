"""Rules that turn what arrives at one place of the arguments into what its annotation names."""

from __future__ import annotations

from ._pieces import Piece

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, Optional

    # It writes bytes to a temporary file. It is None if the arguments hold no bytes.
    ToFile = Optional[Callable[[memoryview], object]]

_KINDS = {str: "a string", int: "a number", float: "a number", bool: "a boolean", list: "a list"}
_KINDS |= {dict: "a map", Piece: "bytes"}


class Misfit(Exception):
    def __init__(self, why: str, keys: Iterable[object] = ()) -> None:
        super().__init__(why)
        self.keys = list(keys)
        """The way to the value, which grows at its start as the exception rises."""


def convert_arguments(rule: Rule, arguments: object, to_file: ToFile) -> Any:
    try:
        return rule.apply(arguments, to_file)
    except Misfit as misfit:
        from ._flaws import spell

        name, *keys = misfit.keys
        raise TypeError(f"cannot take {name}{spell(keys)}: {misfit}") from misfit.__cause__


def apply_at(key: object, rule: Rule, value: Any, to_file: ToFile) -> Any:
    try:
        return rule.apply(value, to_file)
    except Misfit as misfit:
        misfit.keys.insert(0, key)
        raise


class Rule:
    """The base leaves a value as it was returned."""

    name = ""
    takes: tuple[type, ...] = ()
    """The types on the wire that it is for."""
    is_strict = False
    """Whether any other type, but None, is a misfit."""
    changes_json = False
    """Whether it has work to do in arguments that hold no bytes."""
    field_names: frozenset[str] | None = None
    """The keys of a class that travels as a map."""

    def apply(self, value: Any, to_file: ToFile) -> Any:
        if type(value) in self.takes:
            try:
                return self.convert(value, to_file)
            except (ValueError, TypeError, ArithmeticError) as error:
                raise Misfit(f"it is not {self.name}: {error}") from error
        if self.is_strict and value is not None:
            raise Misfit(f"it is {_KINDS[type(value)]}, not {self.name}")
        return as_returned(value) if to_file else value

    def convert(self, value: Any, to_file: ToFile) -> Any:
        return as_returned(value) if to_file else value


ANY = Rule()


def as_returned(value: Any) -> Any:
    kind = type(value)
    if kind is Piece:
        return value.as_returned()
    if kind is list:
        return [as_returned(item) for item in value]
    return {key: as_returned(item) for key, item in value.items()} if kind is dict else value


class Plain(Rule):
    """One of JSON's own types. Only the field of a class is held to it."""

    def __init__(self, name: str, takes: tuple[type, ...], is_strict: bool) -> None:
        self.name, self.takes, self.is_strict = name, takes, is_strict


class OneOf(Plain):
    """A `Literal`, by which a field tells the classes of a union apart."""

    def __init__(self, values: list[object]) -> None:
        super().__init__(" or ".join(map(repr, values)), tuple(map(type, values)), True)
        self._values = values

    def convert(self, value: Any, to_file: ToFile) -> Any:
        if value not in self._values:
            raise Misfit(f"it is {value!r:.100}, not {self.name}")
        return value


class Bytes(Rule):
    takes = (Piece,)

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, value: Piece, to_file: ToFile) -> Any:
        if self.name == "Path" and to_file:
            return to_file(value.data)
        return value.data if self.name == "memoryview" else value.data.tobytes()


class Made(Rule):
    """A class that one function makes of a scalar, a list or a piece."""

    is_strict = changes_json = True

    def __init__(self, name: str, takes: tuple[type, ...], make: Callable[[Any], object]) -> None:
        self.name, self.takes, self._make = name, takes, make

    def convert(self, value: Any, to_file: ToFile) -> Any:
        return self._make(value)


class Items(Rule):
    """A list, tuple or set. `first` has the rules of a tuple's fixed places."""

    takes = (list,)

    def __init__(self, make: Callable[[Any], object], rest: Rule | None, first: list[Rule]) -> None:
        self.name = f"a {getattr(make, '__name__', 'tuple')}"
        self._make, self._rest, self._first = make, rest, first
        self.changes_json = make is not list or bool(rest and rest.changes_json)

    def convert(self, value: list[Any], to_file: ToFile) -> Any:
        if not (self.changes_json or to_file):
            return value
        if self._rest is None and len(value) != len(self._first):
            raise ValueError(f"it has {len(value)} items, not {len(self._first)}")
        rules = self._first if self._rest is None else [self._rest] * len(value)
        return self._make([apply_at(at, rules[at], item, to_file) for at, item in enumerate(value)])


class Entries(Rule):
    name = "a map"
    takes = (dict,)

    def __init__(self, fields: dict[str, Rule], rest: Rule, keys: Rule | None = None) -> None:
        self.fields, self._rest, self._keys = fields, rest, keys
        self.changes_json = bool(keys) or any(it.changes_json for it in (rest, *fields.values()))

    def convert(self, value: dict[str, Any], to_file: ToFile) -> Any:
        if not (self.changes_json or to_file):
            return value
        fields, rest = self.fields, self._rest
        entries = {
            key: apply_at(key, fields.get(key, rest), item, to_file) for key, item in value.items()
        }
        if self._keys is None:
            return entries
        return {apply_at(key, self._keys, key, None): item for key, item in entries.items()}


class Remade(Rule):
    """A map of another class than `dict`."""

    name = "a map"
    takes = (dict,)
    changes_json = True

    def __init__(self, entries: Rule, make: Callable[[Any], object]) -> None:
        self._entries, self._make = entries, make

    def convert(self, value: Any, to_file: ToFile) -> Any:
        return self._make(self._entries.apply(value, to_file))


class Either(Rule):
    """A union. A value that is already of one of its plain types stays as it is."""

    def __init__(self, members: list[Rule]) -> None:
        self._members = sorted(members, key=lambda member: not isinstance(member, Plain))
        self.name = " or ".join(member.name for member in members)
        self.takes = tuple({kind: None for member in members for kind in member.takes})
        self.is_strict = all(member.is_strict or isinstance(member, Plain) for member in members)
        self.is_strict &= any(member.is_strict for member in members)
        self.changes_json = any(member.changes_json for member in members)

    def convert(self, value: Any, to_file: ToFile) -> Any:
        members = [member for member in self._members if type(value) in member.takes]
        if type(value) is dict:
            # A class that was returned has exactly its own fields.
            members = [it for it in members if it.field_names == value.keys()] or members
        misfits, fits = [], []
        for member in members:
            try:
                fits.append(member.apply(value, to_file))
            except Misfit as misfit:
                misfits.append(misfit)
            if fits and not (type(value) is dict and member.field_names == value.keys()):
                break
        if len(fits) > 1:
            classes = " or ".join(type(each).__name__ for each in fits)
            raise Misfit(f"it could be {classes}; give each a Literal field that tells them apart")
        if fits:
            return fits[0]
        if ANY in self._members:
            return ANY.apply(value, to_file)
        raise misfits[0] if len(misfits) == 1 else Misfit(f"it is not {self.name}")
