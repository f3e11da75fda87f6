"""Seeded float32 outputs never change from one release to the next.

`golden/seeded.json` was written at `ba65edb` by `python -m tests.engine.test_seeded`.
"""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jetjax
from jetjax import Grammar, samplers
from jetjax.speculation import Drafter, Lookahead, NGram, SelfVerify
from tests.helpers import GOLDEN, assert_idle, config, golden_model, ids, small_engine

RECORDED = GOLDEN / "seeded.json"
EXACT = ("token_ids", "steps", "cut_token_ids", "cut_steps", "forced", "finish_reason")
CLOSE = ("logprobs", "entropies")


def coin_flip(block):
    return jax.random.bernoulli(block.key, 0.5, block.masked.shape)


SAMPLING = {
    "greedy": {"temperature": 0},
    "filters": {"temperature": 2, "top_k": 30, "top_p": 0.9, "confidence": "filtered"},
    "nucleus": {"temperature": 1.5, "top_p": 0.8},
    "penalty": {"repetition_penalty": 1.5, "n": 2},
    "stop ids": {"min_tokens": 5, "stop_token_ids": range(0, 496, 5), "temperature": 2},
    "stop string": {"stop": ["e", " a"], "min_tokens": 2, "temperature": 3},
    "grammar": {
        "grammar": Grammar.regex("012[a-z]{3}4[a-z]{2}0123456789[a-z ]{3,9}!"),
        "max_tokens": 30,
        "ignore_eos": False,
        "repetition_penalty": 1.2,
    },
    "grammar without jumps": {
        "grammar": Grammar.regex("[a-z]{2}01[a-z ]+"),
        "jump_forward": False,
        "min_tokens": 8,
        "ignore_eos": False,
    },
}
SAMPLERS = {
    "coin flip": {"sampler": coin_flip},
    "two steps": {"denoising_steps": 2},
    "own tokens": {"sampler": samplers.DynamicPmax(0.2), "temperature": 2},
}
LOOKAHEAD = {"speculation": Lookahead(), "sampler": coin_flip, "repetition_penalty": 1.3}
VERIFYING = {
    "self verify": {"speculation": SelfVerify(), "temperature": 2, "top_k": 40},
    "always verify": {"speculation": SelfVerify(min_span=0), "repetition_penalty": 1.5},
}
DRAFTS = {
    "ngram": {"speculation": NGram(min_n=1), "temperature": 0},
    "drafter": {"speculation": Drafter(lambda tokens, count: tokens[-1:] * count), "top_k": 1},
}


def cases_of(family):
    if family == "causal":
        return SAMPLING | DRAFTS
    if family.startswith("sdar"):
        return SAMPLING | SAMPLERS | VERIFYING | {"lookahead": LOOKAHEAD}
    cases = {
        f"{cache}, {name}": {"cache": cache, "block_length": 4, **(SAMPLING | SAMPLERS)[name]}
        for cache in golden_model(family).config.family.caches
        for name in ("filters", "stop ids", "grammar", "coin flip")
    }
    if family == "llada":
        cases |= {c: {"cache": c, "block_length": 4, **LOOKAHEAD} for c in ("var", "block")}
    return cases


def outputs_of(family):
    causal = {"model_type": "qwen3", "block_length": 1}
    params = (
        jetjax.load(GOLDEN / "sdar", dtype="float32", **causal)
        if family == "causal"
        else golden_model(family)
    )
    cases, engine = cases_of(family), small_engine(params)
    prompts = [ids(3 + 5 * index % 23) for index in range(len(cases))]
    configs = [
        config(**{"max_tokens": 18, "seed": seed, **own}) for seed, own in enumerate(cases.values())
    ]
    outputs = {}
    for completion in engine.generate(prompts, configs):
        name = f"{family}: {list(cases)[completion.prompt_index]}: {completion.sample_index}"
        fields = dataclasses.asdict(dataclasses.replace(completion, config=None))
        outputs[name] = {key: fields[key] for key in EXACT}
        outputs[name] |= {key: np.round(fields[key], 4).tolist() for key in CLOSE}
    assert_idle(engine)
    return outputs


FAMILIES = ["sdar", "causal", "sdar_moe", "llada", "dream"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_cache_mode_and_feature_gives_what_it_always_gave(family):
    recorded = json.loads(RECORDED.read_text())
    outputs = outputs_of(family)
    assert outputs.keys() == {name for name in recorded if name.startswith(f"{family}:")}
    for name, got in outputs.items():
        for key in EXACT:
            assert got[key] == recorded[name][key], (name, key)
        for key in CLOSE:
            np.testing.assert_allclose(got[key], recorded[name][key], atol=1e-3, err_msg=name)


if __name__ == "__main__":
    rows = [row for family in FAMILIES for row in outputs_of(family).items()]
    lines = (f"{json.dumps(name)}: {json.dumps(output)}" for name, output in rows)
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
