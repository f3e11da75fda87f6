"""A vmap that bounds its memory, in the forward pass and in the gradient."""

from collections.abc import Callable
from typing import Any

import jax

MOST_VALUES = 2**27  # In one chunk's largest array: 512 MB of float32.


def map_in_chunks(function: Callable[[Any], Any], items: Any, values_per_item: int) -> Any:
    """Maps over the first axis of the pytree `items`."""
    size = 1 << max(MOST_VALUES // values_per_item, 1).bit_length() - 1
    if size >= len(jax.tree.leaves(items)[0]):
        return jax.vmap(function)(items)
    return jax.lax.map(jax.checkpoint(function), items, batch_size=size)
