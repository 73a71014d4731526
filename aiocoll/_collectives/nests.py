"""Nested dicts, lists and tuples of buffers, taken apart and put together again."""

import contextlib
import copy
import operator
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

NODES = (Mapping, list, tuple)
PLAIN = (list, tuple, dict, OrderedDict)
"""These give the same object at each look-up."""
_DEEPEST = 100


class Form(NamedTuple):
    """A container as it was at the call, since the caller may change it before the call ends."""

    node: Any
    keys: list[Any] | None
    children: "list[Form | str | None]"
    """A leaf is its path."""
    is_plain: bool
    """Whether it and all containers in it are `PLAIN`."""


def is_node(obj: object) -> bool:
    """SciPy's `dok_array` is a dict in name only."""
    return isinstance(obj, NODES) and not hasattr(obj.__class__, "toarray")


def take_apart(nest: Any, leaves: dict[str, object], path: str = "", depth: int = 0) -> Form:
    """Add each leaf under its path, such as `['layer'][0]`, in an order that does not depend on any dict's.

    None is no leaf, as in JAX, whose optimisers keep it in their states.
    """
    if depth > _DEEPEST:
        raise ValueError(f"arrays is nested more than {_DEEPEST} deep, or contains itself; flatten it")
    keys = list(nest) if isinstance(nest, Mapping) else None
    children: dict[Any, Form | str | None] = dict.fromkeys(range(len(nest)) if keys is None else keys)
    is_plain = type(nest) in PLAIN
    for key in range(len(nest)) if keys is None else sorted(keys, key=spell):
        child, place = nest[key], f"{path}[{spell(key)}]"
        if is_node(child):
            children[key] = form = take_apart(child, leaves, place, depth + 1)
            is_plain &= form.is_plain
        elif child is not None:
            children[key], leaves[place] = place, child
    # A copy keeps such things as a defaultdict's factory.
    return Form(copy.copy(nest) if isinstance(nest, dict) else nest, keys, list(children.values()), is_plain)


def fill(form: Form, leaves: Mapping[str, object]) -> Any:
    """A container of that form, and of its type where that can be made."""
    node = form.node
    children = [
        fill(child, leaves) if isinstance(child, Form) else child and leaves[child] for child in form.children
    ]
    if form.keys is None:
        if hasattr(node, "_make"):
            return node._make(children)
        return children if isinstance(node, list) else tuple(children)
    plain = dict(zip(form.keys, children, strict=True))
    if isinstance(node, dict):
        with contextlib.suppress(TypeError):  # it is frozen
            for key, child in plain.items():
                node[key] = child
            return node
    with contextlib.suppress(Exception):  # not every class of mappings is made from a dict
        twin = type(node)(plain)
        if len(twin) == len(plain) and all(_is_kept(twin[key], child) for key, child in plain.items()):
            return twin
    return plain


def _is_kept(found: object, given: object) -> bool:
    """Flax's mappings wrap the containers in them anew."""
    return found is given or (isinstance(found, NODES) and isinstance(given, NODES))


def spell(key: Any) -> str:
    """A key as text that is the same in every process."""
    if isinstance(key, str):
        return ascii(str.__str__(key))
    if isinstance(key, tuple):
        return f"({', '.join(map(spell, key))})"
    try:
        return str(operator.index(key))
    except TypeError:
        raise TypeError(
            f"arrays has the key {key!r:.80}, which other ranks cannot match; use str, int or tuples of them"
        ) from None
