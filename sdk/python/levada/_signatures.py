"""Reads an annotation as a rule.

Types are known by name. So nothing is imported for them, and a string annotation works even if it
cannot be evaluated: `Path` imported only for the type checker, or `X | None` on Python 3.9.
"""

from __future__ import annotations

import _ast
import sys

from ._annotations import annotations_of
from ._rules import ANY, Bytes, Either, Entries, Items, OneOf, Plain, Remade, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BYTES = {"bytes": "bytes", "memoryview": "memoryview", "Path": "Path", "PosixPath": "Path"}
_NUMBER = ("a number", (int, float, bool))
_PLAIN: dict[str, tuple[str, tuple[type, ...]]] = {"int": _NUMBER, "float": _NUMBER}
_PLAIN |= {"str": ("a string", (str,)), "bool": ("a boolean", (bool, int))}
_LISTS = {"list", "List", "Sequence", "MutableSequence", "Iterable", "Collection"}
_SETS = {"set": set, "Set": set, "MutableSet": set, "frozenset": frozenset, "FrozenSet": frozenset}
_MAPS = {"dict", "Dict", "Mapping", "MutableMapping"}
_OTHER_MAPS = {"Counter", "OrderedDict"}
_UNIONS = {"Union", "UnionType", "Optional"}
_WRAPPERS = {"Annotated", "Required", "NotRequired", "Final"}
_STANDARD = {"date", "datetime", "time", "timedelta", "Decimal", "UUID"}
_STANDARD_MODULES = {"", "datetime", "dt", "decimal", "uuid"}
_TABLES = {"pandas": "pandas", "pd": "pandas", "polars": "polars", "pl": "polars"}
_TABLES |= {"pyarrow": "arrow", "pa": "arrow"}


class _Type:
    """An annotation's head, which is None if it cannot be resolved, and its arguments."""

    def __init__(self, name: str, arguments: list[Any], head: Any = None, module: str = "") -> None:
        self.name, self.arguments, self.head = name, arguments, head
        self.module = module or str(getattr(head, "__module__", "")).split(".")[0]


class Reading:
    def __init__(
        self, scope: dict[str, Any], seen: tuple[object, ...] = (), in_class: bool = False
    ) -> None:
        self._scope = scope
        self._seen = seen
        self._in_class = in_class

    def rule(self, annotation: Any) -> Rule:
        annotation = getattr(annotation, "__forward_arg__", annotation)
        if annotation is None or annotation in self._seen:  # A recursive alias is followed once.
            return ANY
        inner = Reading(self._scope, (*self._seen, annotation), self._in_class)
        if isinstance(annotation, str):
            try:
                tree: Any = compile(annotation.strip(), "<annotation>", "eval", _ast.PyCF_ONLY_AST)
            except (SyntaxError, ValueError):
                return ANY
            annotation = tree.body
        is_syntax = isinstance(annotation, _ast.AST)
        kind = self._split_syntax(annotation) if is_syntax else _split_object(annotation)
        return inner._class(kind.head) or inner._container(kind) or inner._leaf(kind) or ANY

    def _container(self, kind: _Type) -> Rule | None:
        name, arguments = kind.name, kind.arguments
        if name in _UNIONS:
            members = [self.rule(it) for it in arguments if not _is_constant(it, None)]
            return members[0] if len(members) == 1 else Either(members) if members else ANY
        if name in _WRAPPERS or name in _LISTS or name in _SETS:
            first = self.rule(arguments[0]) if arguments else ANY
            return first if name in _WRAPPERS else Items(_SETS.get(name, list), first, [])
        if name in ("tuple", "Tuple"):
            if arguments and not _is_constant(arguments[-1], ...):
                return Items(tuple, None, [self.rule(argument) for argument in arguments])
            return Items(tuple, self.rule(arguments[0]) if arguments else ANY, [])
        if name in _OTHER_MAPS and kind.module in ("", "collections", "typing"):
            counts = [int] if name == "Counter" and arguments else []
            entries = self._container(_Type("dict", arguments + counts)) or ANY
            return Remade(entries, getattr(__import__("collections"), name))
        if name in _MAPS:
            keys, values = map(self.rule, arguments) if len(arguments) == 2 else (ANY, ANY)
            if keys is ANY or (keys.takes == (str,) and not keys.changes_json):
                return Entries({}, values)
            from ._classes import key

            return Entries({}, values, key(keys))
        return Entries(self._fields(kind.head, self._seen), ANY) if name == "TypedDict" else None

    def _leaf(self, kind: _Type) -> Rule | None:
        name, module = kind.name, kind.module
        if name in _BYTES:
            return Bytes(_BYTES[name])
        if name == "Literal" and self._in_class:
            values = [it.value if isinstance(it, _ast.Constant) else it for it in kind.arguments]
            return OneOf(values) if all(type(it) in (str, int, bool) for it in values) else None
        if name in _PLAIN:
            return Plain(*_PLAIN[name], self._in_class)
        is_standard = name in _STANDARD and module in _STANDARD_MODULES
        is_array = name in ("ndarray", "NDArray")
        is_table = name in ("DataFrame", "Table") and (
            module in _TABLES or (name, module) == ("DataFrame", "")
        )
        if not (is_standard or is_array or is_table):
            return None
        from . import _classes

        if is_table:
            return _classes.table(_TABLES.get(module))
        return _classes.array() if is_array else _classes.standard(name)

    def _class(self, kind: Any) -> Rule | None:
        signs = (
            "__members__",
            "__pydantic_validator__",
            "__fields_set__",
            "__dataclass_fields__",
            "_fields",
        )
        if not isinstance(kind, type) or not any(hasattr(kind, sign) for sign in signs):
            return None
        from . import _classes

        def fields() -> dict[str, Rule]:
            return Reading(self._scope, (), in_class=True)._fields(kind, ())

        if hasattr(kind, "__members__"):
            return _classes.enumeration(kind)
        if hasattr(kind, "__dataclass_fields__"):
            return _classes.Dataclass(kind, fields)
        if issubclass(kind, tuple):
            return _classes.NamedTuple(kind, fields)
        return _classes.Model(kind, fields) if hasattr(kind, "parse_obj") else None

    def _fields(self, kind: Any, seen: tuple[object, ...]) -> dict[str, Rule]:
        fields = {}
        for base in reversed(getattr(kind, "__mro__", ())):
            scope = getattr(sys.modules.get(base.__module__), "__dict__", self._scope)
            if not base.__module__.startswith(("pydantic", "builtins", "typing")):
                reading = Reading(scope, seen, self._in_class)
                fields.update({name: reading.rule(it) for name, it in annotations_of(base).items()})
        return fields

    def _split_syntax(self, node: Any) -> _Type:
        if isinstance(node, _ast.Constant):
            return _Type("Union", [node.value])
        if isinstance(node, _ast.BinOp):
            return _Type("Union", [node.left, node.right])
        head = node.value if isinstance(node, _ast.Subscript) else node
        resolved = self._resolve(head)
        if resolved is not None and head is node:
            return _Type("Union", [resolved])
        arguments = [] if head is node else getattr(node.slice, "elts", [node.slice])
        if resolved is not None:
            kind = _split_object(resolved)
            is_alias = type(resolved).__name__ == "TypeAliasType"
            return kind if is_alias else _Type(kind.name, arguments, kind.head)
        module = getattr(getattr(head, "value", None), "id", "")
        return _Type(
            getattr(head, "id", None) or getattr(head, "attr", ""), arguments, None, module
        )

    def _resolve(self, node: _ast.AST) -> Any:
        if isinstance(node, _ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return self._scope.get(node.id) if isinstance(node, _ast.Name) else None


def _split_object(annotation: Any) -> _Type:
    """An alias is a union of one."""
    kind = type(annotation).__name__
    if kind == "TypeAliasType":
        try:
            return _Type("Union", [annotation.__value__])
        except Exception:
            return _Type("", [])
    if kind == "_TypedDictMeta":
        return _Type("TypedDict", [], annotation)
    if hasattr(annotation, "__supertype__"):
        return _Type("Union", [annotation.__supertype__])
    if hasattr(annotation, "__metadata__"):
        return _Type("Annotated", [annotation.__origin__])
    # From Python 3.14 `Union` is a class, whose `__origin__` is a descriptor for its instances.
    origin = annotation if kind == "type" else getattr(annotation, "__origin__", annotation)
    name = getattr(origin, "__name__", None) or getattr(origin, "_name", None) or kind
    arguments = getattr(annotation, "__args__", ())
    return _Type(name, list(arguments) if isinstance(arguments, tuple) else [], origin)


def _is_constant(annotation: Any, constant: object) -> bool:
    value = annotation.value if isinstance(annotation, _ast.Constant) else annotation
    return value is constant or (constant is None and value is type(None))
