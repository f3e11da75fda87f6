"""An engine's weights: on its device, in host memory, or dropped."""

from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from jetjax.model.params import is_deleted
from jetjax.model.transformer import Weights


class EngineWeights:
    """Weights move one at a time, in place.

    So no move needs room for the model twice, and one that is cut short can be taken up again.
    """

    def __init__(self, weights: Weights, device: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(weights)
        self._dtypes = [leaf.dtype for leaf in self._leaves]  # What the programs are compiled for.
        self._sharding = SingleDeviceSharding(device)
        self._placed: Weights | None = None

    @property
    def dropped(self) -> bool:
        return not self._leaves

    def replace(self, weights: Weights | None) -> None:
        self._placed = None
        self._leaves = jax.tree.leaves(weights)

    def require_alive(self) -> None:
        if any(map(is_deleted, self._leaves[:1])):
            raise ValueError(
                "the engine shares the buffers of params, and they have been donated or deleted: "
                "pass the new params to update_params"
            )

    def bytes_to_place(self) -> int:
        pairs = zip(self._leaves, self._dtypes, strict=True)
        return sum(a.size * dtype.itemsize for a, dtype in pairs if not self._is_shared(a, dtype))

    def on_device(self) -> Weights:
        """Arrays that are already there in the right dtype are shared, not copied."""
        if self._placed is None:
            for index, dtype in enumerate(self._dtypes):
                leaf = self._leaves[index]
                if leaf.dtype != dtype or getattr(leaf, "weak_type", False):
                    leaf = self._readable(leaf).astype(dtype)
                self._leaves[index] = jax.device_put(leaf, self._sharding)
            self._placed = jax.tree.unflatten(self._structure, jax.block_until_ready(self._leaves))
        return self._placed

    def move_to_host(self) -> None:
        self._placed = None
        for leaf in self._leaves:
            if isinstance(leaf, jax.Array):
                leaf.copy_to_host_async()
        for index, leaf in enumerate(self._leaves):
            self._leaves[index] = np.asarray(leaf)

    def _readable(self, leaf: Any) -> Any:
        """A trainer may keep its weights in pinned host memory, where JAX cannot convert them."""
        if isinstance(leaf, jax.Array) and leaf.sharding.memory_kind != self._sharding.memory_kind:
            return jax.device_put(leaf, self._sharding)
        return leaf

    def _is_shared(self, leaf: Any, dtype: np.dtype) -> bool:
        return (
            isinstance(leaf, jax.Array)
            and leaf.dtype == dtype
            and leaf.sharding.is_equivalent_to(self._sharding, leaf.ndim)
        )
