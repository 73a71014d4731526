"""Nested dicts, lists and tuples of buffers, taken apart and put together again."""

import copy
import operator
from collections.abc import Iterator, Mapping
from typing import Any

NODES = (Mapping, list, tuple)
_DEEPEST = 100


def leaves(nest: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Each with its path, such as `['layer'][0]`, in an order that does not depend on that of any dict.

    None is no leaf, as in JAX, whose optimisers keep it in their states.
    """
    if depth > _DEEPEST:
        raise ValueError(f"arrays is nested more than {_DEEPEST} deep, or contains itself; flatten it")
    if isinstance(nest, NODES):
        for key in sorted(nest, key=spell) if isinstance(nest, Mapping) else range(len(nest)):
            yield from leaves(nest[key], f"{path}[{spell(key)}]", depth + 1)
    elif nest is not None:
        yield path, nest


def outline(nest: Any, path: str = "") -> Any:
    """A copy of `nest` with paths for leaves, since the caller may change its own before the call ends."""
    if not isinstance(nest, NODES):
        return None if nest is None else path
    keys = nest if isinstance(nest, Mapping) else range(len(nest))
    return _like(nest, [outline(nest[key], f"{path}[{spell(key)}]") for key in keys])


def fill(form: Any, by_path: Mapping[str, object]) -> Any:
    """The container that an `outline` stands for."""
    if not isinstance(form, NODES):
        return None if form is None else by_path[form]
    return _like(
        form, [fill(child, by_path) for child in (form.values() if isinstance(form, Mapping) else form)]
    )


def _like(node: Any, children: list[object]) -> Any:
    """A container with the keys of `node`, and of its type where that can be made."""
    if isinstance(node, dict):  # a copy keeps such things as a defaultdict's factory
        twin = copy.copy(node)
        try:
            for key, child in zip(node, children, strict=True):
                twin[key] = child
        except TypeError:  # it is frozen
            return type(node)(zip(node, children, strict=True))
        return twin
    if isinstance(node, Mapping):
        plain = dict(zip(node, children, strict=True))
        try:
            return type(node)(plain)  # type: ignore[call-arg]
        except Exception:  # such as the file that np.load gives
            return plain
    if hasattr(node, "_make"):
        return node._make(children)
    return children if isinstance(node, list) else tuple(children)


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
