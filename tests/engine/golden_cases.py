"""The authors' generations, as prompts and configs: see golden/README.md."""

import json

from jetjax import GenerationConfig
from jetjax.decoding.named import BY_NAME
from tests.helpers import GOLDEN

CASES = {
    family: json.loads((GOLDEN / family / "generate.json").read_text())["cases"]
    for family in ("sdar", "sdar_moe", "llada", "dream")
}


DREAMS_NAMES = {
    "maskgit_plus": "low_confidence_static",
    "topk_margin": "top2_margin",
    "entropy": "least_entropy",
}


def config_of(case):
    sampler = DREAMS_NAMES.get(case["strategy"], case["strategy"])
    if (threshold := case.get("threshold", case.get("eb_threshold"))) is not None:
        sampler = type(BY_NAME[sampler])(threshold)
    top_1 = {"temperature": 1.0, "top_k": 1, "confidence": "filtered"}
    return GenerationConfig(
        max_tokens=case["gen_length"],
        block_length=None if case["loop"] == "dream" else case["block_length"],
        denoising_steps=case["denoising_steps"],
        sampler=sampler,
        cache="var" if case["loop"] == "dllm_var" else case["cache"],
        **(top_1 if case["confidence"] == "top_k_1" else {"temperature": 0.0}),
    )


def prompt_of(case):
    return case.get("messages", case["prompt_ids"])


def assert_matches(completion, case):
    assert completion.prompt_token_ids == case["prompt_ids"]
    assert len(completion.token_ids) == case["num_kept"], case["name"]
    assert completion.token_ids + completion.cut_token_ids == case["completion_ids"], case["name"]
    assert completion.steps + completion.cut_steps == case["unmask_step"], case["name"]
    assert completion.forward_passes == case["num_steps"]
    assert completion.finish_reason == ("stop" if case["stop_token_ids"] else "length")
