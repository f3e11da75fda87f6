"""Rotary position embedding, and the ways that checkpoints stretch it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jetjax import checks

type CosSin = Float[Array, "2 *tokens pairs"]

# For each type: the settings that it requires, then those that it may have.
_SETTINGS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (
        ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
        (),
    ),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
    ),
}
_QUERY_SCALING = "llama_4_scaling_beta"


@dataclasses.dataclass(frozen=True)
class Rope:
    """RoPE's settings, with the names that `rope_scaling` gives them in a `config.json`."""

    theta: float = 10_000.0
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: float = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float = 1.0
    partial_rotary_factor: float = (
        1.0  # The share of a head's features that rotate, from the first.
    )
    llama_4_scaling_beta: float = 0.0  # See `query_scale`.

    @classmethod
    def from_dict(cls, config: Mapping[str, Any], max_positions: int) -> "Rope":
        """Reads `rope_theta` with `rope_scaling`, or the newer `rope_parameters`."""
        given: dict[str, Any] = {}
        for key in ("rope_parameters", "rope_scaling"):
            if not isinstance(section := config.get(key) or {}, Mapping):
                raise ValueError(f"{key} must be a mapping, not {section!r}")
            given |= {
                "rope_type" if name == "type" else name: value
                for name, value in section.items()
                if value is not None
            }
        nested_theta = given.pop("rope_theta", cls.theta)
        theta = config.get("rope_theta", nested_theta)
        kind = checks.one_of("rope_scaling type", given.pop("rope_type", "default"), _SETTINGS)
        partial = checks.real_number(
            "partial_rotary_factor", config.get("partial_rotary_factor", 1), 0, 1, above_low=True
        )
        for name, neutral in (("partial_rotary_factor", partial), ("truncate", True)):
            if given.get(name) == neutral:
                del given[name]
        required, optional = _SETTINGS[kind]
        scaling = 0.0
        if kind == "yarn":
            scaling = checks.real_number(_QUERY_SCALING, given.pop(_QUERY_SCALING, 0), 0)
            if {"mscale", "mscale_all_dim"} <= given.keys():  # transformers reads both or neither.
                optional += ("mscale", "mscale_all_dim")
        if unknown := given.keys() - {*required, *optional}:
            raise ValueError(f"rope_scaling of type {kind!r} does not support {sorted(unknown)}")
        if missing := [name for name in required if name not in given]:
            raise ValueError(f"rope_scaling of type {kind!r} lacks {missing}")
        given = {k: checks.real_number(k, v, 0, above_low=True) for k, v in given.items()}
        if kind == "yarn":
            given.setdefault("original_max_position_embeddings", max_positions)
            growth = 0.1 * math.log(max(given["factor"], 1))
            above, below = given.pop("mscale", 1), given.pop("mscale_all_dim", 0)
            given.setdefault("attention_factor", (1 + growth * above) / (1 + growth * below))
        theta = checks.real_number("rope_theta", theta, 1, above_low=True)
        return cls(
            theta, kind, **given, partial_rotary_factor=partial, llama_4_scaling_beta=scaling
        )

    def to_dict(self) -> dict[str, Any]:
        """The older spelling, which every version of transformers reads."""
        required, optional = _SETTINGS[self.rope_type]
        scaling = {name: getattr(self, name) for name in ("rope_type", *required, *optional)}
        if (context := "original_max_position_embeddings") in scaling:
            scaling[context] = int(scaling[context])
        if self.llama_4_scaling_beta:
            scaling[_QUERY_SCALING] = self.llama_4_scaling_beta
        values = {"rope_theta": self.theta, "rope_scaling": scaling if required else None}
        if self.partial_rotary_factor < 1:
            values["partial_rotary_factor"] = self.partial_rotary_factor
        return values

    def frequencies(self, head_dim: int) -> Float[np.ndarray, "pairs"]:
        """Radians per position. Scaling slows each pair by a share of `factor`, from 0 to 1."""
        pair = np.arange(head_dim // 2)
        plain = self.theta ** (-2 * pair / head_dim)
        context = self.original_max_position_embeddings
        slowed = np.ones_like(plain)
        if self.rope_type == "llama3":
            turns = context * plain / (2 * math.pi)
            slowed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        elif self.rope_type == "yarn":  # arXiv 2309.00071, with transformers' rounding of the ramp.
            fast, slow = (
                head_dim / 2 * math.log(context / (2 * math.pi * turns), self.theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
            slowed = np.clip((pair - first) / max(last - first, 1e-3), 0, 1)
        return plain * (1 - slowed + slowed / self.factor)

    def cos_sin(self, positions: Int[Array, "*tokens"], head_dim: int) -> CosSin:
        """The cosine and sine of each token's angle, for each pair of features that rotates."""
        pairs = int(head_dim * self.partial_rotary_factor) // 2
        frequencies = jnp.asarray(self.frequencies(2 * pairs), jnp.float32)
        angles = jnp.outer(positions.astype(jnp.float32), frequencies).reshape(*positions.shape, -1)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self.attention_factor

    def query_scale(self, positions: Int[Array, "*tokens"]) -> Float[Array, "*tokens"] | None:
        """Llama 4's factor for each token's queries, which rises with each original context."""
        if not self.llama_4_scaling_beta:
            return None
        contexts = positions // int(self.original_max_position_embeddings)
        return 1 + self.llama_4_scaling_beta * jnp.log1p(contexts.astype(jnp.float32))


def apply_rope(
    heads: Float[Array, "*tokens kv_heads group head_dim"],
    cos_sin: CosSin,
) -> Float[Array, "*tokens kv_heads group head_dim"]:
    """Rotates each of a head's first `pairs` features with its partner among the next `pairs`."""
    if heads.dtype.itemsize == 2:
        # With 13 bits, every product below is exact in float32. So it does not matter which of them
        # a compiler fuses into a multiply-add, and that can change with the size of the pass.
        cos_sin = jax.lax.reduce_precision(cos_sin, exponent_bits=8, mantissa_bits=12)
    (cos, sin), pairs = cos_sin[..., None, None, :], cos_sin.shape[-1]
    first, second, rest = jnp.split(heads.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(rotated, axis=-1).astype(heads.dtype)


def with_rope_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Both dicts as one. A new scaling replaces the old in either spelling, and keeps its theta."""
    sections = ("rope_parameters", "rope_scaling")
    if overrides.keys().isdisjoint(sections):
        return {**config, **overrides}
    # The last theta that is given counts.
    places = [*map(config.get, sections), config, *map(overrides.get, sections), overrides]
    thetas = [place.get("rope_theta") for place in places if isinstance(place, Mapping)]
    theta = next((each for each in reversed(thetas) if each is not None), None)
    return {**config, **dict.fromkeys(sections), **overrides, "rope_theta": theta}
