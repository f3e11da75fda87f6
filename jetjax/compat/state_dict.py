"""Weights from a model in another framework, which is never imported."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jetjax.model.checkpoint.tensors import check_names, sources
from jetjax.model.config import ModelConfig
from jetjax.model.weights import Weights, dtype_of, weight_names, weight_shapes

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def weights_of(model: Any, config: ModelConfig, dtype: np.dtype) -> Weights:
    """Copies in host memory, from anything with a `state_dict()` or from its result."""
    state = model.state_dict() if hasattr(model, "state_dict") else model
    if not isinstance(state, Mapping):
        raise ValueError(f"expected a model with a state_dict(), not {model!r:.80}")
    tensors = {_WRAPPERS.sub("", str(name)): tensor for name, tensor in state.items()}
    wanted = list(sources(config, tensors))
    shapes = {name: shape for source in wanted for name, shape in source.tensors.items()}
    for name, shape in shapes.items():
        if name in tensors and (found := tuple(np.shape(tensors[name]))) != shape:
            raise ValueError(
                f"tensor {name} has shape {list(found)}, but the config calls for {list(shape)}. "
                "If a trainer has split the weights, gather them first"
            )

    def read(name: str) -> Float[np.ndarray, "..."]:
        return _on_host(name, tensors[name])

    check_names("state_dict", tensors, shapes, config, read)
    names = jax.tree.leaves(weight_names(weight_shapes(config)))
    pairs = zip(wanted, names, strict=True)
    leaves = [
        source.join(map(read, source.tensors), dtype_of(name, dtype)) for source, name in pairs
    ]
    return jax.tree.unflatten(jax.tree.structure(weight_shapes(config)), leaves)


def _on_host(name: str, tensor: Any) -> Float[np.ndarray, "..."]:
    if getattr(tensor, "is_meta", False):
        raise ValueError(f"tensor {name} is on the meta device, and so has no values")
    if "float" not in (dtype := str(getattr(tensor, "dtype", None))) or "float8" in dtype:
        raise ValueError(f"tensor {name} has dtype {dtype}, and quantised weights are not read")
    if hasattr(tensor, "full_tensor"):  # A DTensor.
        tensor = tensor.full_tensor()
    if hasattr(tensor, "detach"):  # torch cannot hand bfloat16 to NumPy.
        tensor = tensor.detach().cpu().float().numpy()
    return np.asarray(tensor)
