"""The table of model families. All but DiffusionGemma share one kind of layer."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from jetjax.model import names
from jetjax.model.names import Names

ATTENTIONS = ("causal", "block_causal", "full")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
    """A model's attention pattern, and how its authors train and decode it."""

    # Under "canvas", a causal encoder reads the text, and a block of noise sees it and itself.
    # Under "seeded", finished text is causal too, and its last token predicts the *seed*: the
    # first token of the next block. That block sees the text and itself.
    attention: Literal["causal", "block_causal", "full", "canvas", "seeded"]
    shifted: bool = False  # A position's logits are those of the token before it.
    block_length: int | None  # Used when the checkpoint names none. None is the whole completion.
    sub_block_length: int | None = None
    denoising_steps: int | None = None  # None is one for each position.
    sampler: str
    threshold: float | None = None  # Set if it differs from that sampler's default.
    confidence: str = "unfiltered"
    caches: tuple[str, ...] = ("block",)  # The default comes first.
    time_schedule: bool = False  # Each step fills a growing share of the remaining masks.
    quota_from_masks: bool = False  # The steps share a block's masks, and not its whole length.
    top_p_first: bool = False
    loss: str = "bound"  # The default `weighting` of `diffusion_loss`.
    # The authors' sampling settings. With `own_settings` they override generation_config.json.
    recommended: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    own_settings: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family(Decoding):
    """A family's decoding, its network, and the names in its checkpoints."""

    architecture: str = ""  # The name of the model's class in transformers.
    names: Names = names.TRANSFORMERS
    qk_norm: bool = False
    qkv_bias: bool = False
    scales_queries: bool = False  # Whether the network reads RoPE's `llama_4_scaling_beta`.
    experts: Literal["softmax", "sigmoid"] | None = None  # The router's score function, if any.
    head_dim: int | None = None  # Used when the checkpoint names none; else hidden size / heads.
    trained_context: int | None = None  # Set if the checkpoints' configs claim a longer context.
    tuned_from: str | None = None  # The model_type in its checkpoints, if that is another's.
    called: str | None = None  # A pattern for checkpoint names, if only the name tells the family.
    draft_adapter: str | None = None  # The subfolder that may hold a LoRA for drafts alone.
    chat_variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)


_GREEDY = {"temperature": 0.0}
_QWEN2: dict[str, Any] = {"qkv_bias": True}
_QWEN3: dict[str, Any] = {"qk_norm": True, "head_dim": 128}
_QWEN3_MOE: dict[str, Any] = {"qk_norm": True, "experts": "softmax"}

_CAUSAL = Family(attention="causal", shifted=True, block_length=1, sampler="sequential")
_SDAR = Family(
    attention="block_causal",
    block_length=4,
    sampler="low_confidence_dynamic",
    caches=("block", "focus"),
)
_FAST_DLLM = Family(
    attention="block_causal",
    shifted=True,
    block_length=32,
    sub_block_length=8,
    sampler="confidence_threshold",
    confidence="filtered",
    caches=("block", "sub_block", "focus"),
    loss="complementary",
    recommended=_GREEDY | {"top_p": 0.95},
    own_settings=True,
)
_LLADA = Family(
    attention="full",
    block_length=32,
    sampler="low_confidence_static",
    confidence="untempered",
    caches=("none", "prefix", "dual", "var", "block"),
    loss="bound_by_row",
    recommended=_GREEDY,
)
_DREAM = Family(
    attention="full",
    shifted=True,
    block_length=None,
    sampler="origin",
    confidence="filtered",
    caches=("none", "prefix", "dual"),
    time_schedule=True,
    top_p_first=True,
    recommended=_GREEDY,
)
_DENSE_LLADA = replace(_LLADA, architecture="LLaDAModelLM", names=names.LLADA)
_LLADA2 = replace(
    _SDAR,
    architecture="LLaDA2MoeModelLM",
    names=names.LLADA2,
    qk_norm=True,
    experts="sigmoid",
    block_length=32,
    threshold=0.95,
    confidence="filtered",
    recommended=_GREEDY,
)


def _a2d(kind: str, architecture: str, network: dict[str, Any]) -> dict[str, Family]:
    """ZHZisZZ/dllm's causal models that were trained further as an MDLM or as a BD3LM."""
    variables = {"enable_thinking": False}
    mdlm = replace(
        _LLADA, architecture=architecture, chat_variables=variables, loss="bound", **network
    )
    bd3lm = replace(mdlm, attention="block_causal", caches=("anchored", "block", "focus"))
    return {kind: mdlm, f"{kind}-bd3lm": replace(bd3lm, tuned_from=kind, called="bd3lm")}


FAMILIES = {
    "sdar": replace(_SDAR, architecture="SDARForCausalLM", **_QWEN3),
    "sdar_moe": replace(_SDAR, architecture="SDARMoeForCausalLM", **_QWEN3_MOE),
    "stable_diffcoder": replace(
        _SDAR,
        architecture="StableDiffcoderForCausalLM",
        tuned_from="llama",
        sampler="confidence_threshold",
        threshold=0.95,
        quota_from_masks=True,
        recommended=_GREEDY,
    ),
    "llada": _DENSE_LLADA,
    "dllm_var": replace(
        _DENSE_LLADA,
        tuned_from="llada",
        called="dllm[-_]var",
        block_length=64,
        sampler="confidence_threshold",
        caches=("var", "none", "prefix", "dual", "block"),
    ),
    "llada_moe": replace(
        _LLADA,
        architecture="LLaDAMoEModel",
        names=names.LLADA_MOE,
        tuned_from="llada",
        **_QWEN3_MOE,
    ),
    "llada2_moe": _LLADA2,
    "llada2_1_moe": replace(
        _LLADA2,
        tuned_from="llada2_moe",
        called=r"llada[-_]?2[-_.]?1(?![0-9b])",
        sampler="token_editing",
        threshold=None,
    ),
    "Dream": replace(_DREAM, architecture="DreamModel", trained_context=2048, **_QWEN2),
    "Fast_dLLM_Qwen": replace(
        _FAST_DLLM, architecture="Fast_dLLM_QwenForCausalLM", names=names.FAST_DLLM, **_QWEN2
    ),
    "diffusion_gemma": Family(
        architecture="DiffusionGemmaForBlockDiffusion",
        names=names.GEMMA,
        experts="softmax",
        attention="canvas",
        block_length=256,
        denoising_steps=48,
        sampler="entropy_renoise",
        caches=("anchored", "block"),
    ),
    "nemotron_labs_diffusion": Family(
        architecture="NemotronLabsDiffusionModel",
        names=names.NEMOTRON,
        scales_queries=True,
        draft_adapter="linear_spec_lora",
        attention="seeded",
        block_length=32,
        sampler="confidence_threshold",
        confidence="untempered",
        caches=("anchored",),
        recommended=_GREEDY,
    ),
    **_a2d("a2d-qwen2", "A2DQwen2LMHeadModel", _QWEN2),
    **_a2d("a2d-qwen3", "A2DQwen3LMHeadModel", _QWEN3),
    **_a2d("a2d-llama", "A2DLlamaLMHeadModel", {}),
    "qwen2": replace(_CAUSAL, architecture="Qwen2ForCausalLM", **_QWEN2),
    "qwen3": replace(_CAUSAL, architecture="Qwen3ForCausalLM", **_QWEN3),
    "qwen3_moe": replace(_CAUSAL, architecture="Qwen3MoeForCausalLM", **_QWEN3_MOE),
    "llama": replace(_CAUSAL, architecture="LlamaForCausalLM"),
}


@functools.cache
def family_for(model_type: str, attention: str | None, shifted: bool | None) -> Family:
    """A family, perhaps with another attention pattern or shift.

    It then takes its `Decoding` from the family that normally has that pattern and shift.
    """
    own = FAMILIES[model_type]
    if own.attention == "canvas" and (attention or shifted):
        raise ValueError(f"attention and shifted do not apply to model_type {model_type!r}")
    attention = attention or own.attention
    if attention == "seeded" and shifted:
        raise ValueError(f"shifted applies to model_type {model_type!r} only along with attention")
    if shifted is None:
        shifted = attention == "causal" or (own.shifted and own.attention != "causal")
    for model in (own, _CAUSAL, _SDAR, _FAST_DLLM, _LLADA, _DREAM):
        if (model.attention, model.shifted) == (attention, shifted):
            facts = {
                field.name: getattr(model, field.name) for field in dataclasses.fields(Decoding)
            }
            return replace(own, **facts)
    raise ValueError("a causal model reads each token off the one before it: shifted must be True")


def with_named_facts(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Adds what only a checkpoint's name tells: how it is decoded, and SDAR's block length."""
    values, own_names = dict(config), (name, str(config.get("_name_or_path")))
    for model_type, family in FAMILIES.items():
        pattern = family.tuned_from == config.get("model_type") and family.called
        if pattern and any(re.search(pattern, each, re.IGNORECASE) for each in own_names):
            values["model_type"] = model_type
    unstated = all(config.get(key) is None for key in ("block_length", "block_size"))
    lengths = re.findall(r"-b(\d+)/?$", "\n".join(own_names), re.MULTILINE)
    if lengths and unstated and config.get("model_type") in ("sdar", "sdar_moe"):
        values["block_length"] = int(lengths[0])
    return values
