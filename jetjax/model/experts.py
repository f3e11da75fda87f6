"""A mixture of experts: its settings, and the MLP that it stands in for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jetjax import checks
from jetjax.model.shards import Shards
from pallas_kernels.backends import Backend
from pallas_kernels.grouped_matmul import grouped_matmul, sort_into_tiles

_REQUIRED = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """The fields have the names that a `config.json` gives them."""

    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in (*_REQUIRED, "decoder_sparse_step"):
            checks.whole_number(name, getattr(self, name), 1, 2**24)
        checks.whole_number("num_experts", self.num_experts, 1, 2**12)
        checks.whole_number("num_experts_per_tok", self.num_experts_per_tok, 1, self.num_experts)
        checks.flag("norm_topk_prob", self.norm_topk_prob)
        if not isinstance(self.mlp_only_layers, list | tuple):
            raise ValueError(f"mlp_only_layers must be a list, not {self.mlp_only_layers!r}")
        layers = (
            checks.whole_number("each of mlp_only_layers", n, 0) for n in self.mlp_only_layers
        )
        object.__setattr__(self, "mlp_only_layers", tuple(layers))

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "Experts":
        given = {key: value for key, value in config.items() if key in EXPERT_KEYS}
        if "num_local_experts" in given:  # As transformers 5 writes it.
            given.setdefault("num_experts", given.pop("num_local_experts"))
        if missing := [key for key in _REQUIRED if key not in given]:
            raise ValueError(f"the model's config lacks {missing[0]}")
        return cls(**given)

    def in_layer(self, index: int) -> bool:
        return index not in self.mlp_only_layers and (index + 1) % self.decoder_sparse_step == 0


EXPERT_KEYS = {"num_local_experts", *(field.name for field in dataclasses.fields(Experts))}


def route(
    scores: Float[Array, "tokens experts"], real: Bool[Array, "#tokens"], settings: Experts
) -> tuple[Int[Array, "tokens choices"], Float[Array, "tokens choices"]]:
    """Each token's experts, and their shares of its output. Padding gets -1, and costs nothing."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(scores), settings.num_experts_per_tok)
    if settings.norm_topk_prob:
        shares /= shares.sum(axis=1, keepdims=True)
    return jnp.where(real[:, None], chosen, -1), shares


def run_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens choices"],
    shares: Float[Array, "tokens choices"],
    gate_up: Float[Array, "experts 2 intermediate hidden"],
    down: Float[Array, "experts hidden intermediate"],
    shards: Shards,
    backend: Backend,
) -> tuple[Float[Array, "tokens hidden"], Int[Array, ""]]:
    """What this device's experts add to the output, and how many of them had a token."""
    own = chosen - shards.index("expert") * len(down)
    tiles, source, place, sizes = sort_into_tiles(own, len(down), backend=backend)
    inner = grouped_matmul(x[source], gate_up, tiles, backend=backend)
    outer = grouped_matmul(inner, down[:, None], tiles, backend=backend)
    results = outer.at[place].get(mode="clip", wrap_negative_indices=False)
    if shards.expert > 1:  # Else only padding lacks a row, and nothing reads its result.
        results = jnp.where(place[..., None] < len(source), results, 0)
    mixed = (results.astype(jnp.float32) * shares[..., None]).sum(axis=1)
    return mixed.astype(x.dtype), jnp.count_nonzero(sizes)
