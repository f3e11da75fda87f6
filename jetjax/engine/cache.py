"""The paged keys and values on the device."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jetjax.engine.limits import Limits
from jetjax.model.params import Params
from pallas_kernels.attention import Pages


class _Shape(NamedTuple):
    layers: int
    pages: tuple[int, ...]
    dtype: np.dtype
    device: Any


class KVCache:
    """One array for each layer. Every pass donates them and puts its results in their place."""

    def __init__(self, params: Params, limits: Limits) -> None:
        model = params.config
        pages = (limits.num_pages, model.num_key_value_heads, 2, limits.page_size, model.head_dim)
        self._shape = _Shape(model.num_hidden_layers, pages, params.dtype, limits.device)
        self.layers: list[Pages] = []
        self.allocate()

    @property
    def num_bytes(self) -> int:
        return self._shape.layers * math.prod(self._shape.pages) * self._shape.dtype.itemsize

    def allocate(self) -> None:
        """Does nothing if the arrays are in place."""
        layers, pages, dtype, device = self._shape
        if self.layers and not any(layer.is_deleted() for layer in self.layers):
            return
        self.free()
        self.layers = [jnp.zeros(pages, dtype, device=device) for _ in range(layers)]

    def free(self) -> None:
        # Deleted outright, because a traceback kept by a notebook may still refer to them.
        layers, self.layers = self.layers, []
        for layer in layers:
            layer.delete()
