"""Makes a result plain, or says what is wrong with it and where. Slow, so it runs only on doubt."""

from __future__ import annotations

import json
import math

from ._encode import MAX_DEPTH, MAX_INTEGER, MIN_INTEGER
from ._pieces import Piece
from ._stand_ins import stand_in

_SHOWN_KEYS = 12
_SHOWN_KEY_CHARACTERS = 60
_JSON = (str, int, float, type(None))


def spell(keys: list[object]) -> str:
    """The way into a value, as Python's subscripts."""
    place = "".join(f"[{key!r:.{_SHOWN_KEY_CHARACTERS}}]" for key in keys[:_SHOWN_KEYS])
    return place + ("..." if len(keys) > _SHOWN_KEYS else "")


def make_plain(result: object, refusal: str = "cannot return result") -> object:
    """The result in JSON's own types, with a `Piece` for bytes."""
    keys: list[object] = []
    try:
        return _plain(result, keys, set())
    except (TypeError, ValueError) as flaw:
        kind = TypeError if isinstance(flaw, TypeError) else ValueError
        raise kind(f"{refusal}{spell(keys)}: {flaw}") from None


def _plain(original: object, keys: list[object], ancestors: set[int]) -> object:
    """On a flaw, `keys` is left as the way to it."""
    item = original
    while not isinstance(item, (*_JSON, dict, list, tuple, Piece)):
        item = stand_in(item)
    if not isinstance(item, (dict, list, tuple)):
        _check_leaf(item)
        return item
    if id(original) in ancestors:
        raise ValueError("it contains itself (a cycle)")
    if len(keys) == MAX_DEPTH:
        raise ValueError(f"a value may nest at most {MAX_DEPTH} deep")
    names = _names(item) if isinstance(item, dict) else None
    ancestors.add(id(original))
    children = []
    for key, child in item.items() if isinstance(item, dict) else enumerate(item):
        keys.append(key)
        children.append(_plain(child, keys, ancestors))
        keys.pop()
    ancestors.remove(id(original))
    return children if names is None else dict(zip(names, children))


def _check_leaf(item: object) -> None:
    if isinstance(item, str):
        _check_text(item, "the string")
    elif isinstance(item, int) and not MIN_INTEGER <= item <= MAX_INTEGER:
        raise ValueError("the integer does not fit in 64 bits; return it as a string")
    elif isinstance(item, float) and not math.isfinite(item):
        raise ValueError(f"JSON has no {json.dumps(item)}; return None or a string")


def _names(mapping: dict[object, object]) -> list[str]:
    keys_by_text: dict[str, object] = {}
    for key in mapping:
        text = _name(key)
        if text in keys_by_text:
            raise ValueError(f"the keys {keys_by_text[text]!r} and {key!r} are the same in JSON")
        keys_by_text[text] = key
    return list(keys_by_text)


def _name(key: object) -> str:
    try:
        plain = key if isinstance(key, _JSON) else stand_in(key)
    except TypeError:
        plain = key
    if isinstance(plain, str):
        _check_text(plain, "a key")
        return str.__str__(plain)
    if isinstance(plain, float) and not math.isfinite(plain):
        raise ValueError(f"a key is {json.dumps(plain)}, which JSON does not have")
    if isinstance(plain, _JSON):
        return json.dumps(plain)
    raise TypeError(f"a key is of type {type(key).__name__}; make it a string")


def _check_text(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        surrogate = f"U+{ord(text[error.start]):04X}"
        raise ValueError(
            f"{what} has a lone surrogate ({surrogate} at index {error.start}), "
            "which is not Unicode text"
        ) from None
