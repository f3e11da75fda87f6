"""LMDeploy's side of the comparison. `run.py` describes what a worker reads and writes.

This is a script for an interpreter that has LMDeploy 0.18, so it imports nothing from jetjax. It
runs LMDeploy's PyTorch engine on token ids, below its tokenizer and its server.
"""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import tokenizers
import torch
import transformers
from lmdeploy.messages import GenerationConfig, PytorchEngineConfig
from lmdeploy.pytorch.engine import Engine
from lmdeploy.pytorch.engine.model_agent import agent
from lmdeploy.pytorch.weight_loader.model_weight_loader import process_weights_after_loading

# SDAR's config classes come as a checkpoint's own code, and have the same fields as Qwen3's.
_CLASSES = {
    "sdar": ("SDARForCausalLM", transformers.Qwen3Config),
    "sdar_moe": ("SDARMoeForCausalLM", transformers.Qwen3MoeConfig),
}
_FLOAT8_CACHE = 16  # A value of `quant_policy`.
_END = "<|endoftext|>"
_sessions = itertools.count()


def describe_model(folder: Path, model: dict[str, Any]) -> None:
    """Writes a checkpoint without weights. LMDeploy loads a tokenizer, but no call uses it."""
    kind = model["model_type"]
    architecture, base = _CLASSES[kind]
    transformers.AutoConfig.register(kind, type("SDARConfig", (base,), {"model_type": kind}))
    names = [_END, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END)
    tokenizer.save_pretrained(folder)
    more = {"architectures": [architecture], "dtype": "bfloat16"}
    (folder / "config.json").write_text(
        json.dumps({"bos_token_id": 0, "eos_token_id": 0} | model | more)
    )


def weight_shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The weights of a checkpoint, under their names there."""
    hidden, head = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    mlps = {"mlp": config.intermediate_size}
    if config.model_type == "sdar_moe":
        layer["mlp.gate"] = (config.num_experts, hidden)
        mlps = {f"mlp.experts.{i}": config.moe_intermediate_size for i in range(config.num_experts)}
    for mlp, width in mlps.items():
        layer[f"{mlp}.gate_proj"] = layer[f"{mlp}.up_proj"] = (width, hidden)
        layer[f"{mlp}.down_proj"] = (hidden, width)
    yield "model.embed_tokens.weight", (config.vocab_size, hidden)
    for index, (name, shape) in itertools.product(range(config.num_hidden_layers), layer.items()):
        yield f"model.layers.{index}.{name}.weight", shape
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (config.vocab_size, hidden)


def load_random_weights(model: Any, _path: str, device: Any = None) -> None:
    """Takes the place of reading files. The model's own loader still fuses and quantizes."""

    def random(shape: tuple[int, ...]) -> Any:
        weight = torch.ones(shape, dtype=torch.bfloat16, device=device)
        return weight if len(shape) == 1 else weight.normal_(0, model.config.initializer_range)

    with torch.inference_mode():
        model.load_weights((name, random(shape)) for name, shape in weight_shapes(model.config))
        process_weights_after_loading(model.to(device).eval())
    torch.cuda.empty_cache()


def engine_config(start: dict[str, Any]) -> Any:
    one_token_a_step = start["block_length"] == start["denoising_steps"]
    return PytorchEngineConfig(
        max_batch_size=start["max_sequences"],
        session_len=start["max_length"],
        num_gpu_blocks=start["num_pages"],
        dllm_block_length=start["block_length"],
        dllm_denoising_steps=start["denoising_steps"],
        dllm_confidence_threshold=0.9,
        # The dynamic strategy reveals one token a step unless more pass the threshold.
        dllm_unmasking_strategy=f"low_confidence_{'dynamic' if one_token_a_step else 'static'}",
        model_format="fp8" if start["float8"] else None,
        quant_policy=_FLOAT8_CACHE if start["float8"] else 0,
        # Only the dense model with blocks of 4 has a workload whose samples share a prompt.
        enable_prefix_caching=(
            one_token_a_step and not start["float8"] and start["model"]["model_type"] == "sdar"
        ),
        enable_metrics=False,
        distributed_executor_backend="uni",  # One process, which does not need Ray.
    )


async def time_call(engine: Any, call: dict[str, Any]) -> dict[str, float]:
    settings = call["settings"]

    async def count_tokens(prompt: list[int]) -> int:
        config = GenerationConfig(
            max_new_tokens=settings["max_tokens"],
            ignore_eos=True,
            do_sample=True,
            temperature=settings.get("temperature", 1.0),
            top_k=settings.get("top_k", 0),
            top_p=settings.get("top_p", 1.0),
        )
        outputs = engine.create_instance().async_stream_infer(next(_sessions), prompt, config)
        return sum([len(output.token_ids) async for output in outputs])

    started = time.perf_counter()
    samples = [count_tokens(prompt) for prompt in call["prompts"] for _ in range(settings["n"])]
    tokens = sum(await asyncio.gather(*samples))
    return {"tokens": tokens, "seconds": time.perf_counter() - started}


async def answer(engine: Any, warm_up: list[dict[str, Any]], pipe: TextIO) -> None:
    engine.start_loop()
    for call in warm_up:
        await time_call(engine, call)
    print(json.dumps({"ready_at": time.time()}), file=pipe, flush=True)
    # The engine's own tasks must go on while this waits, to free the last call's sessions.
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await time_call(engine, json.loads(line))), file=pipe, flush=True)


def main() -> None:
    folder = Path(sys.argv[1])
    start = json.loads((folder / "start.json").read_text())
    describe_model(folder, start["model"])
    agent.load_model_weights = load_random_weights
    with open(int(sys.argv[2]), "w") as pipe:
        asyncio.run(answer(Engine(str(folder), engine_config(start)), start["warm_up"], pipe))


if __name__ == "__main__":
    main()
