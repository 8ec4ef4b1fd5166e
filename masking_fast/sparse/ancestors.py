"""Each class's ancestor in a taxonomy, some steps up. A class with fewer ancestors gives its root."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

Taxonomy = Mapping[Any, Any] | Iterable[Sequence[Hashable]]


def ancestors(taxonomy: Any, classes: Sequence[Any] | None, depth: int) -> tuple[list[Any], list[Hashable]]:
    """The classes, by default the taxonomy's own, and a key for the ancestor of each."""
    if not isinstance(taxonomy, Mapping):
        if isinstance(taxonomy, str) or not isinstance(taxonomy, Iterable):
            raise ValueError(f"taxonomy must be a mapping or a list of paths, got {type(taxonomy).__name__}")
        paths = _plain(taxonomy)
        groups = [_along(path, number, depth) for number, path in enumerate(paths)]
        if classes is not None and len(classes) != len(groups):
            raise ValueError(f"taxonomy has {len(groups)} classes, but classes has {len(classes)}")
        return list(range(len(groups))), groups

    of_paths = any(_is_path(value) for value in taxonomy.values())
    inner = set() if of_paths else set(taxonomy.values())
    if not of_paths:
        _refuse_cycles(taxonomy)
    if classes is None:
        classes = _leaves([node for node in taxonomy if node not in inner])
    if lost := [node for node in classes if node not in taxonomy and node not in inner]:
        raise ValueError(f"taxonomy does not have the class {lost[0]!r}")
    if of_paths:
        return list(classes), [_along(taxonomy[node], node, depth) for node in classes]
    return list(classes), [_climb(taxonomy, node, depth) for node in classes]


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _is_path(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) == 1


def _leaves(nodes: list[Any]) -> Sequence[Any]:
    """Names keep their order, and numbers are class numbers."""
    if all(isinstance(node, str) for node in nodes):
        return nodes
    if set(nodes) != set(range(len(nodes))):
        raise ValueError(f"taxonomy's leaves must be names, or the numbers below {len(nodes)}; pass classes")
    return range(len(nodes))


def _along(path: Any, node: Any, depth: int) -> Hashable:
    """The path so far is the key, so that two branches may each have an "Other"."""
    if not _is_path(path):
        raise ValueError(f"taxonomy must give the class {node!r} a list of ancestors, got {path!r}")
    steps = tuple(filterfalse(_is_blank, _plain(path)))
    return steps[: max(len(steps) - depth + 1, 1)] or (None, node)


def _is_blank(node: Any) -> bool:
    """As tables pad a short path, or mark a root."""
    return node is None or node == "" or node != node


def _parent(parents: Mapping[Any, Any], node: Any) -> Any:
    parent = parents.get(node)
    return None if _is_blank(parent) or parent == node else parent


def _climb(parents: Mapping[Any, Any], node: Any, depth: int) -> Hashable:
    while depth and (parent := _parent(parents, node)) is not None:
        node, depth = parent, depth - 1
    return node


def _refuse_cycles(parents: Mapping[Any, Any]) -> None:
    reached_from: dict[Any, int] = {}
    for walk, node in enumerate(parents):
        while node is not None and node not in reached_from:
            reached_from[node], node = walk, _parent(parents, node)
        if reached_from.get(node) == walk:
            raise ValueError(f"taxonomy has a cycle: {node!r} is its own ancestor")
