"""Says what is wrong with a result, and where. Slow, so it runs only once there is doubt."""

from __future__ import annotations

import json
import math

from ._encode import MAX_DEPTH, MAX_INTEGER, MIN_INTEGER, convert

_SHOWN_KEYS = 12
_SHOWN_KEY_CHARACTERS = 60


def raise_first(result: object) -> None:
    """Returns if there is no flaw."""
    keys: list[object] = []
    try:
        _check(result, keys, set())
    except (TypeError, ValueError) as flaw:
        place = "".join(f"[{key!r:.{_SHOWN_KEY_CHARACTERS}}]" for key in keys[:_SHOWN_KEYS])
        place += "..." if len(keys) > _SHOWN_KEYS else ""
        kind = TypeError if isinstance(flaw, TypeError) else ValueError
        raise kind(f"cannot return result{place}: {flaw}") from None


def _check(item: object, keys: list[object], ancestors: set[int]) -> None:
    """On a flaw, `keys` is left as the way to it."""
    if not isinstance(item, (dict, list, tuple)):
        _check_leaf(item)
        return
    if id(item) in ancestors:
        raise ValueError("it contains itself (a cycle)")
    if len(keys) == MAX_DEPTH:
        raise ValueError(f"a value may nest at most {MAX_DEPTH} deep")
    if isinstance(item, dict):
        _check_keys(item)
    ancestors.add(id(item))
    for key, child in item.items() if isinstance(item, dict) else enumerate(item):
        keys.append(key)
        _check(child, keys, ancestors)
        keys.pop()
    ancestors.remove(id(item))


def _check_leaf(item: object) -> None:
    if item is not None and not isinstance(item, (str, int, float)):
        item = convert(item)
    if isinstance(item, str):
        _check_text(item, "the string")
    elif isinstance(item, int) and not MIN_INTEGER <= item <= MAX_INTEGER:
        raise ValueError("the integer does not fit in 64 bits; return it as a string")
    elif isinstance(item, float) and not math.isfinite(item):
        raise ValueError(f"JSON has no {json.dumps(item)}; return None or a string")


def _check_keys(mapping: dict[object, object]) -> None:
    keys_by_text: dict[str, object] = {}
    for key in mapping:
        if isinstance(key, str):
            _check_text(key, "a key")
            text = key
        elif isinstance(key, float) and not math.isfinite(key):
            raise ValueError(f"a key is {json.dumps(key)}, which JSON does not have")
        elif key is None or isinstance(key, (int, float)):
            text = json.dumps(key)
        else:
            raise TypeError(f"a key is of type {type(key).__name__}; make it a string")
        if text in keys_by_text:
            raise ValueError(f"the keys {keys_by_text[text]!r} and {key!r} are the same in JSON")
        keys_by_text[text] = key


def _check_text(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        surrogate = f"U+{ord(text[error.start]):04X}"
        raise ValueError(
            f"{what} has a lone surrogate ({surrogate} at index {error.start}), "
            "which is not Unicode text"
        ) from None
