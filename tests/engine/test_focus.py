"""`cache="focus"`, against a plain loop over `forward` with a cache."""

import re

import numpy as np
import pytest
from scipy.special import log_softmax

import jetjax
from jetjax import samplers
from jetjax.cli import main
from tests.helpers import (
    GOLDEN,
    assert_idle,
    assert_same,
    config,
    cpu_mesh,
    golden_model,
    ids,
    small_engine,
)

BLOCK, ROOM = 16, 64


def plain_loop(params, prompt, end, steps, threshold):
    """Greedy `LowConfidenceDynamic`. Returns the tokens, their log-probabilities, and the rows."""
    mask, drawable = params.config.mask_token_id, params.config.drawable_ids()
    tokens, logprobs = np.array([*prompt, *[mask] * (ROOM - len(prompt))]), np.zeros(ROOM)
    cache, total_steps, rows = jetjax.init_cache(params, 1, ROOM + BLOCK), 0, 0

    def run(first, last):
        padded = np.pad(tokens[first:last], (0, BLOCK - last + first))[None]
        options = {"start": first, "lengths": [last - first], "block_length": BLOCK}
        out = jetjax.forward(params, padded, cache=cache, **options)
        return log_softmax(np.float64(out.logits[0]), axis=1), out.cache

    for start in range(0, end, BLOCK):
        first = start
        for step in range(steps):
            if not len(masks := start + np.flatnonzero(tokens[start : start + BLOCK] == mask)):
                break
            revealed = start + BLOCK - len(masks) - len(prompt)
            count = max(4, 2 * -(-BLOCK // steps), -(-2 * revealed // max(total_steps, 1)))
            whole = step == steps - 1 or count >= len(masks)
            shown, last = (masks, start + BLOCK) if whole else (masks[:count], masks[count - 1] + 1)
            table, cache = run(first, last)
            table = np.where(drawable, table[shown - first], -np.inf)
            quota = BLOCK // steps + (step < BLOCK % steps)
            chosen = (np.exp(table.max(axis=1)) > threshold) | (step == steps - 1)
            chosen[np.argsort(-table.max(axis=1))[:quota]] = True
            tokens[shown[chosen]] = table.argmax(axis=1)[chosen]
            logprobs[shown[chosen]] = table.max(axis=1)[chosen]
            first, total_steps, rows = masks[0], total_steps + 1, rows + last - first
        if start + BLOCK < end:
            cache, rows = run(start, start + BLOCK)[1], rows + BLOCK
    return tokens[len(prompt) : end].tolist(), logprobs[len(prompt) : end], rows


def focused(**settings):
    return config(**{"cache": "focus", "block_length": BLOCK, "max_tokens": 30, **settings})


@pytest.mark.parametrize(("length", "steps", "threshold"), [(16, 16, 1), (21, 6, 1), (3, 16, 0.1)])
def test_it_runs_what_its_rule_says(sdar, length, steps, threshold):
    sampler = samplers.LowConfidenceDynamic(threshold)
    cfg = focused(max_tokens=48 - length, denoising_steps=steps, sampler=sampler, temperature=0)
    [got] = small_engine(sdar).generate([ids(length)], cfg)
    tokens, logprobs, rows = plain_loop(sdar, ids(length), 48, steps, threshold)
    assert (got.token_ids, got.metrics.forward_tokens) == (tokens, rows)
    np.testing.assert_allclose(got.logprobs, logprobs, atol=1e-3)
    assert (got.forward_passes < len(tokens)) == (steps < 16 or threshold < 1)


def mixed_requests():
    kinds = [{}, {"denoising_steps": 5}, {"sampler": "random"}, {"cache": "block"}]
    kinds += [{"sampler": "dynamic_pmax", "trace": True}, {"cfg_scale": 0.5}]
    configs = [focused(seed=seed, **kind) for seed, kind in enumerate(kinds)]
    return [ids(32) + ids(1 + 3 * seed) for seed in range(len(kinds))], configs


@pytest.mark.parametrize("family", ["sdar", pytest.param("fast_dllm_v2", marks=pytest.mark.slow)])
def test_batching_shared_prefixes_and_preemption_change_nothing(family):
    params, (prompts, configs) = golden_model(family), mixed_requests()
    engine = small_engine(params)
    alone = [engine.generate([p], c)[0] for p, c in zip(prompts, configs, strict=True)]
    assert engine.stats.prefix_hit_tokens > 0
    assert_same(engine.generate(prompts, configs), alone)
    with small_engine(params, num_pages=12) as tight:
        assert_same(tight.generate(prompts, configs), alone)
        assert tight.stats.preemptions > 0
        assert_idle(tight)
    first_step = alone[4].trace["index"][alone[4].trace["step"] == 1]
    assert 0 < len(first_step) <= 4


@pytest.mark.slow
def test_a_mesh_changes_nothing(sdar):
    on_mesh = jetjax.load(GOLDEN / "sdar", dtype="float32", mesh=cpu_mesh(data=2, tensor=2))
    requests = mixed_requests()
    assert_same(small_engine(on_mesh).generate(*requests), small_engine(sdar).generate(*requests))


def test_shifted_logits_come_from_a_token_that_ran():
    """The second step needs the block's first token, and so runs what the exact mode runs."""
    params, cfg = golden_model("fast_dllm_v2"), {"block_length": 4, "denoising_steps": 2}
    exact, got = small_engine(params).generate(
        [ids(8)] * 2, [focused(cache="block", **cfg), focused(**cfg)]
    )
    assert_same([got], [exact])


def test_what_it_cannot_do_is_refused(sdar, capsys):
    for settings, other in [
        ({"speculation": "lookahead"}, "states cannot branch"),
        ({"sampler": "token_editing"}, "a sampler that revises"),
    ]:
        with pytest.raises(ValueError, match=other):
            jetjax.generate(sdar, [ids(4)], focused(**settings))
    with pytest.raises(ValueError, match="cache='focus' cannot be combined with a Template"):
        jetjax.generate(sdar, jetjax.Template(ids(4), jetjax.Hole(3), ids(2)), focused())
    with pytest.raises(ValueError, match="does not apply to model_type 'llada'"):
        jetjax.generate(golden_model("llada"), [ids(4)], focused())
    with pytest.raises(ValueError, match=re.escape("cache='focus', whose steps replay cannot")):
        jetjax.ReplayBatch.from_completions(small_engine(sdar).generate([ids(4)], focused()))
    assert main(["generate", "hello", "--cache=focus", "--for-replay"]) != 0
    assert "which replay refuses" in capsys.readouterr().err


def test_a_job_for_replay_refuses_a_line_with_this_mode(tmp_path, capsys):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "a"}\n{"prompt": "b", "cache": "focus"}\n')
    assert main(["generate", f"--input={path}", "--for-replay"]) != 0
    out, err = capsys.readouterr()
    assert not out
    assert "line 2: --for-replay cannot be combined with cache='focus'" in err
