"""A model's shape and special tokens, read from the keys of a `config.json`."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from jetjax import checks
from jetjax.model.families import ATTENTIONS, FAMILIES, Family, family_for
from jetjax.model.gemma_config import GEMMA_KEYS, SLIDING, GemmaSettings, flattened, longest_canvas
from jetjax.model.rope import Rope, with_rope_overrides
from jetjax.sampling import samplers

MAX_BLOCK_LENGTH = 1024

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_EXPERT_SIZES = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_PATTERN_KEYS = ("attention", "shifted")
_DECODING_KEYS = (*_PATTERN_KEYS, "default_sampler")  # Where unset, the family decides.
_NO_EXPERTS = {"num_experts": (0,), "num_local_experts": (0,)}
_ALIASES = {"block_size": "block_length", "num_local_experts": "num_experts"}
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_AUTO_CLASSES = ("AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM")
# A class's name is its network's, with an ending for the head. torch's FSDP adds a prefix.
_CLASS_AFFIXES = re.compile(r"^FSDP|(ForCausalLM|ForBlockDiffusion|LMHeadModel|ModelLM|Model)$")
COMMON_KEYS = {
    *_SIZES,
    *_NO_EXPERTS,
    *("model_type", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"),
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "layer_types"),
    *("tie_word_embeddings", "initializer_range", "block_length", "block_size"),
    *("mask_token_id", "eos_token_id", *_DECODING_KEYS),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """The settings of a mixture of experts, with the names that a `config.json` gives them."""

    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()
    score_function: str = "softmax"
    # The remaining fields apply with "sigmoid" scores, as in LLaDA2.
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0
    num_shared_experts: int = 0
    first_k_dense_replace: int = 0

    def __post_init__(self) -> None:
        for name in (*_EXPERT_SIZES, "decoder_sparse_step"):
            checks.whole_number(name, getattr(self, name), 1, 2**24)
        checks.whole_number("num_experts", self.num_experts, 1, 2**12)
        checks.whole_number("num_experts_per_tok", self.num_experts_per_tok, 1, self.num_experts)
        checks.flag("norm_topk_prob", self.norm_topk_prob)
        checks.one_of("score_function", self.score_function, ("softmax", "sigmoid"))
        checks.real_number("routed_scaling_factor", self.routed_scaling_factor, 0)
        for name in ("num_shared_experts", "first_k_dense_replace"):
            checks.whole_number(name, getattr(self, name), 0, 2**12)
        groups = checks.whole_number("n_group", self.n_group, 1, max(self.num_experts // 2, 1))
        kept = checks.whole_number("topk_group", self.topk_group, 1, groups) * self.num_experts
        if self.num_experts % groups or kept // groups < self.num_experts_per_tok:
            raise ValueError(
                f"n_group ({groups}) must divide num_experts ({self.num_experts}), and topk_group "
                "of them must hold num_experts_per_tok"
            )
        if not isinstance(self.mlp_only_layers, list | tuple):
            raise ValueError(f"mlp_only_layers must be a list, not {self.mlp_only_layers!r}")
        layers = (
            checks.whole_number("each of mlp_only_layers", n, 0) for n in self.mlp_only_layers
        )
        object.__setattr__(self, "mlp_only_layers", tuple(layers))

    @classmethod
    def from_dict(cls, config: Mapping[str, Any], score_function: str) -> "Experts":
        given = {key: value for key, value in config.items() if key in expert_keys(score_function)}
        if "num_local_experts" in given:  # As transformers 5 writes it.
            given.setdefault("num_experts", given.pop("num_local_experts"))
        if missing := [key for key in _EXPERT_SIZES if key not in given]:
            raise ValueError(f"the model's config lacks {missing[0]}")
        return cls(**given)

    def to_dict(self) -> dict[str, Any]:
        keys = expert_keys(self.score_function)
        return {key: value for key, value in vars(self).items() if key in keys}

    @property
    def sigmoid(self) -> bool:
        return self.score_function == "sigmoid"

    def in_layer(self, index: int) -> bool:
        dense = index in self.mlp_only_layers or index < self.first_k_dense_replace
        return not dense and (index + 1) % self.decoder_sparse_step == 0


def expert_keys(score_function: str) -> set[str]:
    names = [field.name for field in dataclasses.fields(Experts)]
    end = None if score_function == "sigmoid" else names.index("score_function")
    return {"num_local_experts", *names[:end]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's architecture. Fields that a `config.json` also has go by the same names.

    `block_length` is the default block length, `mask_token_id` is the mask, and `stop_token_ids`
    are the checkpoint's end-of-text and end-of-turn tokens.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    block_length: int | None  # None makes the whole completion one block.
    rms_norm_eps: float = 1e-6
    rope: Rope = dataclasses.field(default_factory=Rope)
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    mask_token_id: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    tokenizer_length: int | None = None  # Ids from here on only pad the vocabulary.
    experts: Experts | None = None
    # The ids below `tokenizer_length` that no token has.
    tokenizer_gaps: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    attention: str | None = None  # These two override the family's attention pattern and shift.
    shifted: bool | None = None
    generation_config: str = dataclasses.field(default="{}", repr=False)  # That file, as JSON.
    gemma: GemmaSettings | None = None
    draft_rank: int = 0  # The rank of the LoRA that adapts `SelfDraft`'s drafts, or 0 for none.
    default_sampler: str | None = None  # The name of a built-in sampler, in place of the family's.

    def __post_init__(self) -> None:
        _family_of(vars(self))
        heads = ("num_attention_heads", "num_key_value_heads", "head_dim")
        for name in (*_SIZES, *heads, "max_position_embeddings"):
            checks.whole_number(name, getattr(self, name), 1, 2**24)
        checks.whole_number("num_hidden_layers", self.num_hidden_layers, 1, 1024)
        checks.real_number("rms_norm_eps", self.rms_norm_eps, 0)
        checks.real_number("initializer_range", self.initializer_range, 0)
        checks.flag("tie_word_embeddings", self.tie_word_embeddings)
        if self.default_sampler is not None:
            checks.one_of("default_sampler", self.default_sampler, samplers.BY_NAME)
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, not {self.head_dim}")
        if self.block_length is not None or self.family.block_length is not None:
            checks.whole_number("block_length", self.block_length, 1, MAX_BLOCK_LENGTH)
        self.resolve_block_length(self.block_length)
        if bool(self.family.experts) != (self.experts is not None):
            need = "needs" if self.family.experts else "takes no"
            raise ValueError(f"model_type {self.model_type!r} {need} experts")
        if (self.family.attention == "canvas") != (self.gemma is not None):
            raise ValueError("gemma's settings go with model_type 'diffusion_gemma', and no other")
        checks.whole_number(
            "draft_rank", self.draft_rank, 0, 2**16 * bool(self.family.draft_adapter)
        )
        if self.rope.llama_4_scaling_beta and not self.family.scales_queries:
            raise ValueError(f"model_type {self.model_type!r} takes no llama_4_scaling_beta")
        if self.gemma:
            self.gemma.require_fit(self.num_hidden_layers, self.num_attention_heads)
        if self.has_mask or self.mask_token_id is not None:
            checks.whole_number("mask_token_id", self.mask_token_id, 0, self.vocab_size - 1)
        for token in self.stop_token_ids:
            checks.whole_number("eos_token_id", token, 0, self.vocab_size - 1)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Builds a config from the contents of a config.json.

        Without a `mask_token_id`, a diffusion model takes the vocabulary's last id for it.
        """
        family = _family_of(config)
        config = {k: v for k, v in _with_standard_keys(config, family).items() if v is not None}
        _check_class(config, family)
        _check_supported(config, family)
        _require_one_rope(config)
        config = {**family.names.defaults, **config, **family.names.fixed_values}
        if "partial_rotary_factor" not in family.names.defaults:
            config.pop("partial_rotary_factor", None)
        if config.get("attention") == "causal":
            config["block_length"] = 1

        def required(key: str) -> int:
            if key not in config:
                raise ValueError(f"the model's config lacks {family.names.keys.get(key, key)}")
            return checks.whole_number(key, config[key], 1)

        sizes: dict[str, Any] = {key: required(key) for key in (*_SIZES, "num_attention_heads")}
        heads = sizes["num_attention_heads"]
        positions = checks.whole_number(
            "max_position_embeddings", config.get("max_position_embeddings", 2048), 1
        )
        rope = Rope.from_dict(config, positions)
        if rope.rope_type == "yarn":  # Qwen's advice is to add YaRN and leave the old limit as is.
            positions = max(positions, int(rope.factor * rope.original_max_position_embeddings))
        masked = family.attention not in ("causal", "canvas")
        optional = ("rms_norm_eps", "tie_word_embeddings", "initializer_range", *_DECODING_KEYS)
        return cls(
            model_type=config["model_type"],
            num_key_value_heads=config.get("num_key_value_heads", heads),
            head_dim=config.get("head_dim", family.head_dim or sizes["hidden_size"] // heads),
            max_position_embeddings=positions,
            block_length=config.get("block_length", config.get("block_size", family.block_length)),
            rope=rope,
            mask_token_id=config.get("mask_token_id", sizes["vocab_size"] - 1) if masked else None,
            stop_token_ids=as_ids(config.get("eos_token_id")),
            experts=Experts.from_dict(config, family.experts) if family.experts else None,
            gemma=GemmaSettings.from_dict(config) if family.attention == "canvas" else None,
            draft_rank=config.get("draft_rank", 0),
            **sizes,
            **{key: config[key] for key in optional if key in config},
        )

    def to_dict(self) -> dict[str, Any]:
        """The keys of a `config.json` that `from_dict` turns back into this config."""
        keys = COMMON_KEYS - ({"block_length", "mask_token_id"} if self.causal else set())
        values = {key: value for key, value in vars(self).items() if key in keys}
        values = {k: v for k, v in values.items() if v is not None or k not in _DECODING_KEYS}
        values |= self.experts.to_dict() if self.experts else {}
        values |= vars(self.gemma) if self.gemma else {}
        values |= {"draft_rank": self.draft_rank} if self.draft_rank else {}
        return {**values, **self.rope.to_dict(), "eos_token_id": list(self.stop_token_ids)}

    def drawable_ids(self) -> Bool[np.ndarray, "vocab"]:
        """Which ids may be sampled: all of the tokenizer's, except the mask."""
        ids = np.arange(self.vocab_size)
        banned = (*self.tokenizer_gaps, *[self.mask_token_id] * self.has_mask)
        return (ids < (self.tokenizer_length or self.vocab_size)) & ~np.isin(ids, np.array(banned))

    @property
    def family(self) -> Family:
        """How the model decodes. `family.attention` and `family.shifted` describe its network."""
        return family_for(self.model_type, self.attention, self.shifted)

    @property
    def causal(self) -> bool:
        return self.family.attention == "causal"

    @property
    def seeded(self) -> bool:
        """Whether finished text is causal, and predicts the first token of the next block."""
        return self.family.attention == "seeded"

    def decodes_causally(self, block_length: int | None) -> bool:
        """Whether blocks of this length make decoding autoregressive."""
        return self.causal or (self.seeded and block_length == 1)

    @property
    def has_mask(self) -> bool:
        return not self.causal and self.gemma is None

    @property
    def logit_cap(self) -> float | None:
        return self.gemma.final_logit_softcapping if self.gemma else None

    @property
    def full_attention(self) -> bool:
        return self.family.attention == "full"

    @property
    def sparse_layers(self) -> list[int]:
        """The layers with experts in place of an MLP."""
        layers = range(self.num_hidden_layers)
        return list(filter(self.experts.in_layer, layers)) if self.experts else []

    @property
    def activations_per_token(self) -> int:
        """An upper estimate of a layer's activations for one token, without attention scores."""
        mlp = 4 * self.intermediate_size
        if experts := self.experts:
            per_choice = experts.moe_intermediate_size + 2 * self.hidden_size
            mlp = max(mlp, (experts.num_experts_per_tok + experts.num_shared_experts) * per_choice)
        return mlp + 8 * self.hidden_size

    @property
    def group_size(self) -> int:
        """The number of query heads that share one KV head."""
        return self.num_attention_heads // self.num_key_value_heads

    @property
    def cache_values_per_token(self) -> int:
        return 2 * sum(math.prod(self.kv_shape(n)) for n in range(self.num_hidden_layers))

    def slides(self, layer: int) -> bool:
        """Whether this layer sees only a window of the latest keys."""
        return self.gemma is not None and self.gemma.layer_types[layer] == SLIDING

    def kv_shape(self, layer: int) -> tuple[int, int]:
        """This layer's number of KV heads, and their size."""
        if self.gemma and not self.slides(layer):
            return self.gemma.num_global_key_value_heads, self.gemma.global_head_dim
        return self.num_key_value_heads, self.head_dim

    def require_no_canvas(self, what: str, reason: str) -> None:
        """Raises a `ValueError` for DiffusionGemma, to which the feature `what` does not apply."""
        if self.gemma:
            raise ValueError(f"{what} does not apply to model_type {self.model_type!r}: {reason}")

    def resolve_block_length(self, block_length: int | None, whole: int = 1) -> int:
        """Checks a block length, or gives the default. `whole` is the completion's length."""
        if block_length is None:
            return self.block_length or whole
        if self.causal and block_length != 1:
            raise ValueError(
                f"block_length={block_length} needs a block-diffusion model, "
                f"and model_type {self.model_type!r} is causal"
            )
        longest = math.inf if self.full_attention else MAX_BLOCK_LENGTH
        if self.gemma:
            longest = longest_canvas(self.block_length)
        return checks.whole_number("block_length", block_length, 1, longest)


def keys_read(family: Family) -> set[str]:
    """The keys of a `config.json` that jetjax reads for this family."""
    own = {*family.names.neutral_values, *family.names.keys.values(), *family.names.defaults}
    own |= GEMMA_KEYS if family.attention == "canvas" else set()
    own |= {"draft_rank"} if family.draft_adapter else set()
    return COMMON_KEYS | own | (expert_keys(family.experts) if family.experts else set())


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    family = _family_of({**config, **overrides})
    if unknown := overrides.keys() - keys_read(family):
        raise ValueError(
            f"unknown override {', '.join(sorted(unknown))}: "
            f"choose from {', '.join(sorted(keys_read(family)))}"
        )
    overrides = {
        _ALIASES.get(key, key): v for key, v in _with_standard_keys(overrides, family).items()
    }
    # The user's `attention` also decides whether the config's class names a family.
    pattern = {"attention": overrides["attention"]} if "attention" in overrides else {}
    values = _with_standard_keys({**config, **pattern}, family)
    if "model_type" in overrides:  # The user has said which model it is.
        values = without_class(values)
    if any(name == "rope_theta" for _, name, _ in _rope_settings(overrides)):
        for key in (key for key in _ROPE_SECTIONS if isinstance(values.get(key), Mapping)):
            values[key] = {name: v for name, v in values[key].items() if name != "rope_theta"}
    else:  # A new scaling keeps the config's theta, so there must be only one.
        _require_one_rope(values, only="rope_theta")
    return with_rope_overrides(values, overrides)


def without_class(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without the name of its class, but with the family that the name selects."""
    values = {**config, "model_type": _model_type(config)}
    return {key: value for key, value in values.items() if key not in ("architectures", "auto_map")}


def as_ids(value: Any) -> tuple[int, ...]:
    """Configs give `eos_token_id` as nothing, one id or a list."""
    if value is None:
        return ()
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(checks.whole_number("eos_token_id", token, 0) for token in values)


def _family_of(config: Mapping[str, Any]) -> Family:
    attention, shifted = map(config.get, _PATTERN_KEYS)
    attention = (
        attention if attention is None else checks.one_of("attention", attention, ATTENTIONS)
    )
    shifted = shifted if shifted is None else checks.flag("shifted", shifted)
    return family_for(_model_type(config), attention, shifted)


def _model_type(config: Mapping[str, Any]) -> str:
    """The `model_type` whose family the config belongs to.

    LLaDA-MoE's checkpoints give that of dense LLaDA, which is another network. Stable-DiffCoder's
    give Llama's, and only their class shows that they are not causal.
    """
    model_type = checks.one_of("model_type", config.get("model_type"), FAMILIES)
    if model_type == "llama" and config.get("attention") is None:
        tuned = FAMILIES["stable_diffcoder"].architecture
        return (
            "stable_diffcoder"
            if _network_of(tuned) in map(_network_of, _classes(config))
            else model_type
        )
    sparse = model_type == "llada" and "expert_intermediate_size" in config
    return "llada_moe" if sparse else model_type


def _with_standard_keys(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    values = (
        {**config, "model_type": _model_type(config)} if "model_type" in config else dict(config)
    )
    if family.attention == "canvas":
        values = flattened(values)
    for ours, theirs in family.names.keys.items():
        if (value := values.pop(theirs, None)) is not None:
            values[ours] = value
    return values


def _classes(config: Mapping[str, Any]) -> list[str]:
    """The names of the model's classes in transformers."""
    auto_map = config.get("auto_map")
    coded = map(auto_map.get, _AUTO_CLASSES) if isinstance(auto_map, Mapping) else ()
    paths = filter(None, (*checks.several(config.get("architectures")), *coded))
    return [str(path).rpartition(".")[2] for path in paths]


def _network_of(class_name: str) -> str:
    return _CLASS_AFFIXES.sub("", class_name).lower()


def _check_class(config: Mapping[str, Any], family: Family) -> None:
    """Raises an error for an unknown model that borrows a known `model_type`.

    A diffusion model may keep the class of the model that it was tuned from.
    """
    if "attention" in config:  # The user has said how the network is used.
        return
    known = {
        _network_of(other.architecture)
        for other in FAMILIES.values()
        if other.attention == "causal" or family.attention != "causal"
    }
    for name in _classes(config):
        if _network_of(name) not in known:
            raise ValueError(
                f"the class {name}, in the config's architectures or auto_map, is not supported "
                f"with model_type {config['model_type']!r}, and may be decoded differently. If it "
                f"has the same network, set attention to one of {', '.join(ATTENTIONS)} in "
                "config.json or jetjax.load"
            )


def _rope_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields the place, name and value of each RoPE setting. A config has three places for them."""
    sections = {"at the top level": {"rope_theta": config.get("rope_theta")}}
    sections |= {f"in {key}": config.get(key, {}) for key in _ROPE_SECTIONS}
    for place, section in sections.items():
        for name, value in section.items() if isinstance(section, Mapping) else ():
            if value is not None and value != "default":
                yield place, "rope_type" if name == "type" else name, value


def _require_one_rope(config: Mapping[str, Any], only: str | None = None) -> None:
    """Checks that no setting has two values, since transformers 4 and 5 choose differently."""
    first: dict[str, tuple[str, Any]] = {}
    for place, name, value in _rope_settings(config):
        other_place, other = first.setdefault(name, (place, value))
        if other != value and only in (None, name):
            raise ValueError(
                f"the model's config has two values of {name}: {other!r} {other_place} and "
                f"{value!r} {place}. Remove one, or pass the right one to jetjax.load"
            )


def _check_supported(config: Mapping[str, Any], family: Family) -> None:
    neutral_values = dict(family.names.neutral_values)
    if not family.experts:
        neutral_values |= _NO_EXPERTS
    if family.qkv_bias:
        del neutral_values["attention_bias"]
    for key, neutral in neutral_values.items():
        switched_off = key == "sliding_window" and config.get("use_sliding_window") is False
        if key in config and config[key] not in neutral and not switched_off:
            raise ValueError(
                f"the model's config has {key}={config[key]!r}, which is not supported"
            )
    if family.experts and 0 in checks.several(config.get("moe_layer_freq")):
        raise ValueError("the model's moe_layer_freq has dense layers, which is not supported")
    others = {str(kind) for kind in config.get("layer_types", ())} - {"full_attention"}
    if others and family.attention != "canvas":
        raise ValueError(
            f"the model's layer_types include {sorted(others)}, which is not supported"
        )
