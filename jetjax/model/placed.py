"""A model made ready for inference: its placement, its backends, and its weights on the devices."""

import logging
from typing import Any, Literal

import jax
import numpy as np

from jetjax.model.params import Params, is_deleted, require_concrete
from jetjax.model.quantization import formats_of, quantization_of, quantize_in_place
from jetjax.model.sharding import Placement, bytes_on_a_device, is_placed, place
from jetjax.model.vectors import join_vectors
from jetjax.model.weights import Weights, dtype_of, weight_names
from pallas_kernels.backends import Backend, Choice, Problem, choose_backend, converts_weights

logger = logging.getLogger("jetjax")


def placement_of(params: Params) -> Placement:
    require_concrete(params, "generation")
    placement = Placement.of(params.weights, params.config)
    if placement.shards.expert > 1 and not params.config.sparse_layers:
        raise ValueError(
            f"the mesh does not fit the model: expert={placement.shards.expert} has 0 experts to "
            "divide, so its devices would all do the same work. Use tensor or data"
        )
    return placement


def announce_backend(requested: Backend | Literal["auto"], device: Any, problem: Problem) -> Choice:
    """Chooses the backends and logs why, as a warning if that leaves a GPU slow."""
    choice = choose_backend(requested, device, problem)
    backends = choice.backends
    slow = backends.attention == "xla" and requested == "auto" and device.platform != "cpu"
    logger.log(logging.WARNING if slow else logging.INFO, "backend: %s", choice)
    if backends.matmul == "xla" and converts_weights(device, problem):
        logger.warning(
            "%s has no %s arithmetic, so the xla backend converts all weights in every pass. "
            "That saves memory, but is slower than 16-bit weights",
            device.device_kind,
            "float8" if problem.quantize == "fp8" else "4-bit",
        )
    return choice


class PlacedWeights:
    """The weights of an engine or a scorer, on its devices or in host memory.

    Weights move one at a time, in place. So no move needs room for the model twice, and an
    interrupted move can be resumed.
    """

    def __init__(self, params: Params, placement: Placement, backend: Backend) -> None:
        weights, self._config = params.weights, params.config
        self._leaves, self._structure = jax.tree.flatten(weights)
        named = zip(jax.tree.leaves(weight_names(weights)), self._leaves, strict=True)
        # The dtype and sharding that the programs are compiled for.
        self._targets = [(dtype_of(name, a.dtype), placement.sharding(name)) for name, a in named]
        self._placed: Weights | None = None
        self.dtype, self._placement, self._backend = params.dtype, placement, backend
        self._formats = formats_of(weights, params.config)

    @property
    def dropped(self) -> bool:
        return not self._leaves

    def conform(self, weights: Weights) -> Weights:
        """New weights, quantized if the engine's are."""
        given = quantization_of(weights)
        if given and not self._formats:
            raise ValueError(f"the new params have quantize={given!r}, and the engine's do not")
        if self._formats and not given:
            weights = jax.tree.map(lambda leaf: leaf, weights)  # The caller's tree stays as it is.
            quantize_in_place(weights, self._formats, self.dtype, self._placement)
        if formats_of(weights, self._config) != self._formats:
            raise ValueError(
                "the new params are quantized in another way than the engine's: load them with the "
                "same quantize and mesh, or pass unquantized ones"
            )
        return weights

    def replace(self, weights: Weights | None) -> None:
        self._placed = None
        self._leaves = jax.tree.leaves(weights)

    def copy_numpy_leaves(self) -> None:
        """Copies the weights that stay on the host, where the caller may go on to change them."""
        self._leaves = [a.copy() if isinstance(a, np.ndarray) else a for a in self._leaves]

    def require_alive(self) -> None:
        if any(map(is_deleted, self._leaves[:1])):
            raise ValueError(
                "the engine shares the buffers of params, and they have been donated or deleted: "
                "pass the new params to update_params"
            )

    def bytes_to_place(self) -> int:
        """The bytes that `on_device` would still take on one device."""
        pairs = zip(self._leaves, self._targets, strict=True)
        return sum(bytes_on_a_device(a.shape, *to) for a, to in pairs if not is_placed(a, *to))

    def on_device(self) -> Weights:
        """The weights as the programs take them. Those already in place are not copied."""
        if self._placed is None:
            for index, target in enumerate(self._targets):
                if not is_placed(leaf := self._leaves[index], *target) or leaf.weak_type:
                    self._leaves[index] = place(leaf, *target)
            # This copies nothing. It commits all arrays to their devices, in one quick call.
            self._leaves = jax.device_put(self._leaves, [sharding for _, sharding in self._targets])
            weights = jax.tree.unflatten(self._structure, self._leaves)
            if self._backend == "mosaic":
                weights = join_vectors(weights, self._config, self._placement.shards)
            self._placed = jax.block_until_ready(weights)
        return self._placed

    def move_to_host(self) -> None:
        self._placed = None
        for leaf in self._leaves:
            if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
                leaf.copy_to_host_async()
        for index, leaf in enumerate(self._leaves):
            if getattr(leaf, "is_fully_addressable", True):
                self._leaves[index] = np.asarray(leaf)
            else:  # Each process keeps its own shards.
                on_host = leaf.sharding.with_memory_kind("pinned_host")
                self._leaves[index] = jax.device_put(leaf, on_host).block_until_ready()
