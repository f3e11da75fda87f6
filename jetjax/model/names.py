"""What checkpoints call the config's keys and the transformer's weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Names:
    weights: Mapping[str, str]
    layer: str  # Comes before the names of `layer_weights`.
    layer_weights: Mapping[str, tuple[str, ...]]  # The tensors that each weight joins.
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Where they are not ours.
    # Keys that would change the computation, each with the values that leave it as jetjax does it.
    neutral_values: Mapping[str, tuple[Any, ...]]
    exported_values: Mapping[str, Any]


TRANSFORMERS = Names(
    weights={
        "embedding": "model.embed_tokens.weight",
        "head": "lm_head.weight",
        "final_norm": "model.norm.weight",
    },
    layer="model.layers.{layer}.",
    layer_weights={
        "attention_norm": ("input_layernorm.weight",),
        "qkv": tuple(f"self_attn.{part}_proj.weight" for part in "qkv"),
        "qkv_bias": tuple(f"self_attn.{part}_proj.bias" for part in "qkv"),
        "query_norm": ("self_attn.q_norm.weight",),
        "key_norm": ("self_attn.k_norm.weight",),
        "out": ("self_attn.o_proj.weight",),
        "mlp_norm": ("post_attention_layernorm.weight",),
        "gate_up": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
        "down": ("mlp.down_proj.weight",),
        "router": ("mlp.gate.weight",),
        "experts_gate_up": (
            "mlp.experts.{expert}.gate_proj.weight",
            "mlp.experts.{expert}.up_proj.weight",
        ),
        "experts_down": ("mlp.experts.{expert}.down_proj.weight",),
    },
    neutral_values={
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "use_sliding_window": (False,),
        "sliding_window": (),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "use_mrope": (False,),
        "quantization_config": (),
        "shared_expert_intermediate_size": (0,),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "dual_chunk_attention_config": (),
    },
    exported_values={"hidden_act": "silu", "attention_bias": False, "sliding_window": None},
)

_LLADA_VALUES = {
    "activation_type": "silu",
    "alibi": False,
    "attention_layer_norm": False,
    "bias_for_layer_norm": False,
    "block_group_size": 1,
    "block_type": "llama",
    "include_bias": False,
    "include_qkv_bias": False,
    "input_emb_norm": False,
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "rope": True,
    "scale_logits": False,
}
LLADA = Names(
    weights={
        "embedding": "model.transformer.wte.weight",
        "head": "model.transformer.ff_out.weight",
        "final_norm": "model.transformer.ln_f.weight",
    },
    layer="model.transformer.blocks.{layer}.",
    layer_weights={
        "attention_norm": ("attn_norm.weight",),
        "qkv": tuple(f"{part}_proj.weight" for part in "qkv"),
        "out": ("attn_out.weight",),
        "mlp_norm": ("ff_norm.weight",),
        "gate_up": ("ff_proj.weight", "up_proj.weight"),
        "down": ("ff_out.weight",),
    },
    keys={
        "vocab_size": "embedding_size",
        "hidden_size": "d_model",
        "intermediate_size": "mlp_hidden_size",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "num_key_value_heads": "n_kv_heads",
        "max_position_embeddings": "max_sequence_length",
        "tie_word_embeddings": "weight_tying",
    },
    neutral_values={"clip_qkv": (), "quantization_config": ()}
    | {key: (value,) for key, value in _LLADA_VALUES.items()},
    exported_values=_LLADA_VALUES,
)
