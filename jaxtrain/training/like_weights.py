"""Like layers' small weights, updated as one stack, so that the update does not grow with depth."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.stacks import stack, unstack
from jaxtrain.core.types import PyTree, Shape

LARGEST = 2**16
"""The elements of the largest weight that is stacked. A stack is a copy, which costs memory."""
_FEWEST = 3
_LAYER = re.compile(r"^(blocks|tower\.layers)\.\d+\.")


class LikeWeights:
    """Sets of small float32 weights that differ only in their layer, and all the others alone.

    It works on trees that keep what belongs to each weight in dicts by its path, as an optimizer's
    state does. A set's stack takes the path of its first member.
    """

    def __init__(self, weights: Mapping[str, Shape], may_stack: bool) -> None:
        alike = defaultdict[tuple, list[str]](list)
        for name, like in weights.items():
            if may_stack and like.size <= LARGEST and like.dtype == jnp.float32:
                alike[_LAYER.sub(r"\1.", name), like.shape, like.sharding].append(name)
        self._paths = weights.keys()
        self._sets = {names[0]: names for names in alike.values() if len(names) >= _FEWEST}

    def stack(self, tree: PyTree) -> PyTree:
        """The tree with each set stacked."""

        def stacked(by_path: dict) -> dict:
            rest = dict(by_path)
            for first, names in self._sets.items():
                rest[first] = jax.tree.map(lambda *each: stack(each), *map(rest.pop, names))
            return rest

        return self._map_dicts(stacked, tree) if self._sets else tree

    def unstack(self, tree: PyTree) -> PyTree:
        """The inverse of `stack`."""

        def apart(by_path: dict) -> dict:
            result = dict(by_path)
            for first, names in self._sets.items():
                result.update(zip(names, unstack(by_path[first], len(names)), strict=True))
            return result

        return self._map_dicts(apart, tree) if self._sets else tree

    def map(self, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        """`function` of stacked trees, which gives the first one's next value.

        It sees a stack as one layer's weight. What belongs to no weight must not depend on any.
        """
        if not self._sets:
            return function(*trees)
        by_count = defaultdict[int, set[str]](set)
        for name in self._paths - {name for names in self._sets.values() for name in names[1:]}:
            by_count[len(self._sets.get(name, ()))].add(name)
        results = []
        for count, names in sorted(by_count.items()):
            own = self._map_dicts(lambda x, names=names: {k: x[k] for k in names}, trees)
            axes = jax.tree.map(self._axis, own, is_leaf=self._is_by_path)
            results.append((jax.vmap(function, axes, axes[0]) if count else function)(*own))
        return self._map_dicts(lambda *parts: {k: x for p in parts for k, x in p.items()}, *results)

    def _map_dicts(self, function: Callable[..., dict], *trees: PyTree) -> PyTree:
        def visit(first: Any, *rest: Any) -> Any:
            return function(first, *rest) if self._is_by_path(first) else first

        return jax.tree.map(visit, *trees, is_leaf=self._is_by_path)

    def _axis(self, node: object) -> int | None:
        return 0 if self._is_by_path(node) else None

    def _is_by_path(self, node: object) -> bool:
        return isinstance(node, dict) and not self._paths.isdisjoint(node)
