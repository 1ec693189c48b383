"""Reads from a handler's annotations how it wants its bytes.

Types are known by name. So nothing is imported for them, and a string annotation works even if it
cannot be evaluated: `Path` imported only for the type checker, or `X | None` on Python 3.9.
"""

from __future__ import annotations

import _ast
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LEAVES = {"bytes": "bytes", "memoryview": "memoryview", "Path": "Path", "PosixPath": "Path"}
_LISTS = {"list", "List", "Sequence", "MutableSequence", "Iterable", "Collection"}
_MAPS = {"dict", "Dict", "Mapping", "MutableMapping"}
_UNIONS = {"Union", "UnionType", "Optional"}
_WRAPPERS = {"Annotated", "Required", "NotRequired"}


class Shape:
    """What is wanted at one place in the arguments, by what turns out to be there."""

    def __init__(self) -> None:
        self.leaf: str | None = None
        self.items: Shape | None = None
        self.fields: dict[str, Shape] = {}
        self.other_fields: Shape | None = None

    def wants_only_bytes(self) -> bool:
        children = (self.items, self.other_fields, *self.fields.values())
        return self.leaf in (None, "bytes") and all(
            child.wants_only_bytes() for child in children if child
        )


def shape_of_arguments(handler: object) -> Shape | None:
    """None if the handler takes plain `bytes` everywhere."""
    function = _annotated_function(handler)
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    shape = Shape()
    shape.fields = {name: Shape() for name in named}
    has_star, has_double_star = bool(code.co_flags & 0x04), bool(code.co_flags & 0x08)
    targets = dict(shape.fields)
    if has_double_star:
        shape.other_fields = targets[code.co_varnames[len(named) + has_star]] = Shape()
    for name, annotation in function.__annotations__.items():
        if name in targets:
            _add(targets[name], annotation, function.__globals__, ())
    return None if shape.wants_only_bytes() else shape


def reshape(value: Any, shape: Shape | None, to_file: Callable[[memoryview], object]) -> Any:
    """Replaces the views in `value` with what `shape` wants, in place."""
    kind = type(value)
    if kind is memoryview:
        leaf = shape and shape.leaf
        if leaf == "memoryview":
            return value
        return to_file(value) if leaf == "Path" else value.tobytes()
    if kind is list:
        items = shape.items if shape else None
        value[:] = [reshape(item, items, to_file) for item in value]
    elif kind is dict:
        for key, item in value.items():
            field = shape.fields.get(key, shape.other_fields) if shape else None
            value[key] = reshape(item, field, to_file)
    return value


def _annotated_function(handler: Any) -> Any:
    """Looks through decorators, `functools.partial` and callable objects."""
    for _ in range(100):
        if hasattr(handler, "__wrapped__"):
            handler = handler.__wrapped__
        elif hasattr(handler, "__code__"):
            break
        elif hasattr(handler, "func"):
            handler = handler.func
        elif callable(handler):
            handler = handler.__call__
    return handler


def _add(shape: Shape, annotation: Any, scope: dict[str, Any], seen: tuple[object, ...]) -> None:
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if annotation in seen:  # A recursive type.
        return
    seen = (*seen, annotation)
    if isinstance(annotation, str):
        try:
            tree: Any = compile(annotation.strip(), "<annotation>", "eval", _ast.PyCF_ONLY_AST)
        except (SyntaxError, ValueError):
            return
        annotation = tree.body
    if isinstance(annotation, _ast.AST):
        name, arguments = _split_syntax(annotation, scope)
    else:
        name, arguments = _split_object(annotation)

    if name in _LEAVES:
        shape.leaf = shape.leaf or _LEAVES[name]
    elif name in _LISTS and arguments:
        shape.items = shape.items or Shape()
        _add(shape.items, arguments[0], scope, seen)
    elif name in _MAPS and arguments:
        shape.other_fields = shape.other_fields or Shape()
        _add(shape.other_fields, arguments[-1], scope, seen)
    elif name in _UNIONS or name in _WRAPPERS:
        for argument in arguments if name in _UNIONS else arguments[:1]:
            _add(shape, argument, scope, seen)
    elif name == "TypedDict" and isinstance(annotation, type):
        scope = getattr(sys.modules.get(annotation.__module__), "__dict__", scope)
        for key, field in annotation.__annotations__.items():
            _add(shape.fields.setdefault(key, Shape()), field, scope, seen)


def _split_object(annotation: Any) -> tuple[str, list[Any]]:
    """A type's name and its arguments. An alias is a union of one."""
    kind = type(annotation).__name__
    if kind == "TypeAliasType":
        try:
            return "Union", [annotation.__value__]
        except Exception:
            return "", []
    if kind == "_TypedDictMeta":
        return "TypedDict", []
    if hasattr(annotation, "__metadata__"):
        return "Annotated", [annotation.__origin__]
    origin = getattr(annotation, "__origin__", annotation)
    name = getattr(origin, "__name__", None) or getattr(origin, "_name", None) or kind
    return name, list(getattr(annotation, "__args__", ()))


def _split_syntax(node: Any, scope: dict[str, Any]) -> tuple[str, list[Any]]:
    if isinstance(node, _ast.Constant):
        return "Union", [node.value]
    if isinstance(node, _ast.BinOp):
        return "Union", [node.left, node.right]
    head = node.value if isinstance(node, _ast.Subscript) else node
    resolved = _resolve(head, scope)
    if resolved is not None and head is node:
        return "Union", [resolved]
    spelling = getattr(head, "id", None) or getattr(head, "attr", "")
    name = spelling if resolved is None else _split_object(resolved)[0]
    return name, [] if head is node else getattr(node.slice, "elts", [node.slice])


def _resolve(node: _ast.AST, scope: dict[str, Any]) -> Any:
    if isinstance(node, _ast.Attribute):
        return getattr(_resolve(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, _ast.Name) else None
