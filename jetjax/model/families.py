"""The table of model families. They share one transformer and differ only in these facts."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Family:
    attention: Literal["causal", "block_causal"]
    architecture: str  # The name of its class in transformers.
    qk_norm: bool
    block_length: int  # Used when the checkpoint names none.
    sampler: str
    confidence: str = "unfiltered"
    cache: str = "block"
    head_dim: int | None = None  # Used when the checkpoint names none; else hidden size / heads.


FAMILIES = {
    "sdar": Family(
        "block_causal",
        "SDARForCausalLM",
        qk_norm=True,
        block_length=4,
        sampler="low_confidence_dynamic",
        head_dim=128,
    ),
    "qwen3": Family(
        "causal",
        "Qwen3ForCausalLM",
        qk_norm=True,
        block_length=1,
        sampler="sequential",
        head_dim=128,
    ),
    "llama": Family(
        "causal", "LlamaForCausalLM", qk_norm=False, block_length=1, sampler="sequential"
    ),
}
