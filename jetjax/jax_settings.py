"""Keeps the user's JAX settings from changing or breaking what jetjax computes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


@contextlib.contextmanager
def own_settings(device: Any = None) -> Iterator[None]:
    """JAX's defaults, for this thread. With `device`, new arrays are made there."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with (
        jax.set_mesh(None) if has_mesh else contextlib.nullcontext(),
        jax.default_device(device) if device else contextlib.nullcontext(),
        jax.disable_jit(False),
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
    ):
        yield
