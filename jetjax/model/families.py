"""The table of model families. They share one transformer and differ only in these facts."""

import dataclasses
from typing import Literal

from jetjax.model.names import LLADA, TRANSFORMERS, Names


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # The name of its class in transformers.
    attention: Literal["causal", "block_causal", "full"]
    names: Names = TRANSFORMERS
    qk_norm: bool = False
    qkv_bias: bool = False
    experts: bool = False
    head_dim: int | None = None  # Used when the checkpoint names none; else hidden size / heads.
    trained_context: int | None = None  # Where its configs claim a longer one.
    tuned_from: str | None = None  # The model_type that its checkpoints give, if not its own.

    # How its authors decode.
    block_length: int | None  # Used when the checkpoint names none. None is the whole completion.
    sampler: str
    confidence: str = "unfiltered"
    caches: tuple[str, ...] = ("block",)  # The default comes first.
    shifted: bool = False  # A position's logits are those of the token before it.
    time_schedule: bool = False  # The quota is a growing share of the masks that are left.
    top_p_first: bool = False


_LLAMA = Family(
    architecture="LlamaForCausalLM",
    attention="causal",
    block_length=1,
    sampler="sequential",
    shifted=True,
)
_QWEN3 = dataclasses.replace(_LLAMA, architecture="Qwen3ForCausalLM", qk_norm=True, head_dim=128)
_SDAR = Family(
    architecture="SDARForCausalLM",
    attention="block_causal",
    qk_norm=True,
    head_dim=128,
    block_length=4,
    sampler="low_confidence_dynamic",
)
_LLADA = Family(
    architecture="LLaDAModelLM",
    attention="full",
    names=LLADA,
    block_length=32,
    sampler="low_confidence_static",
    confidence="untempered",
    caches=("none", "prefix", "dual", "var", "block"),
)

FAMILIES = {
    "sdar": _SDAR,
    "sdar_moe": dataclasses.replace(
        _SDAR, architecture="SDARMoeForCausalLM", experts=True, head_dim=None
    ),
    "llada": _LLADA,
    "dllm_var": dataclasses.replace(
        _LLADA,
        tuned_from="llada",
        block_length=64,
        sampler="confidence_threshold",
        caches=("var", "none", "prefix", "dual", "block"),
    ),
    "Dream": Family(
        architecture="DreamModel",
        attention="full",
        qkv_bias=True,
        trained_context=2048,
        block_length=None,
        sampler="origin",
        confidence="filtered",
        caches=("none", "prefix", "dual"),
        shifted=True,
        time_schedule=True,
        top_p_first=True,
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": dataclasses.replace(
        _QWEN3, architecture="Qwen3MoeForCausalLM", experts=True, head_dim=None
    ),
    "llama": _LLAMA,
}
