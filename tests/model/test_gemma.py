"""DiffusionGemma against transformers' outputs, and in the engine."""

import dataclasses
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jetjax
from jetjax.bench.workloads import GEMMA_26B
from jetjax.model.checkpoint.tensors import check_names, sources
from jetjax.model.config import ModelConfig
from jetjax.model.weights import weight_shapes
from jetjax.samplers import EndLast, EntropyRenoise
from jetjax.sampling.noise import noise_ids
from pallas_kernels.norm import rms_norm
from tests.helpers import (
    GOLDEN,
    assert_idle,
    assert_same,
    config,
    cpu_mesh,
    golden_model,
    ids,
    internals,
    record_programs,
    small_engine,
)

FOLDER = GOLDEN / "diffusion_gemma"
CASES = json.loads((FOLDER / "generate.json").read_text())["cases"]
SETTINGS = ("entropy_bound", "t_min", "t_max", "stability_threshold", "confidence_threshold")
WINDOW, slow = 24, pytest.mark.slow


@pytest.fixture
def gemma():
    return golden_model("diffusion_gemma")


@struct.dataclass
class WithDraws(EntropyRenoise):
    """Takes the tokens that transformers drew."""

    drawn: np.ndarray = None

    def __call__(self, block):
        own = self.drawn[block.offset // len(block.masked), block.step]
        return super().__call__(block.replace(tokens=own))


def config_of(case):
    settings = {name: case[name] for name in SETTINGS} | {"noise": case["noise_ids"]}
    sampler = EntropyRenoise(**settings)
    if drawn := case.get("drawn_ids"):
        padded = [rows + rows[-1:] * (case["denoising_steps"] - len(rows)) for rows in drawn]
        sampler = WithDraws(**settings, drawn=np.array(padded))
    shape = {
        name: case[name] for name in ("block_length", "denoising_steps", "stop_token_ids", "cache")
    }
    return config(max_tokens=case["gen_length"], temperature=0, sampler=sampler, **shape)


def check(engine, cases):
    prompts = [case.get("messages", case["prompt_ids"]) for case in cases]
    for case, got in zip(cases, engine.generate(prompts, list(map(config_of, cases))), strict=True):
        assert got.prompt_token_ids == case["prompt_ids"]
        assert got.token_ids == case["completion_ids"][: case["num_kept"]], case["name"]
        assert got.steps == case["unmask_step"][: case["num_kept"]]
        assert (got.block_steps, got.forward_passes) == (case["canvas_steps"], case["num_steps"])
    assert_idle(engine)
    for replica in internals(engine).replicas:
        assert replica.allocator.sliding_pool.num_free == replica.allocator.sliding_pool.num_pages


@pytest.mark.parametrize("index", [pytest.param(0, marks=slow), pytest.param(1, marks=slow), 2])
def test_logits_match_with_and_without_conditioning(gemma, index):
    golden = {k[:-2]: v for k, v in np.load(FOLDER / "logits.npz").items() if k[-1] == str(index)}
    tokens, length = golden["input_ids"][None], int(golden["block_length"])
    padded = np.pad(tokens, ((0, 0), (0, 3)))
    first = jetjax.logits(gemma, padded, block_length=length, lengths=[tokens.size])[:, :-3]
    np.testing.assert_allclose(first[0, -length:], golden["logits"], atol=1e-3)
    options = {"block_length": length, "capture": ["hidden"]}
    second = jax.jit(lambda p: jetjax.forward(gemma, tokens, conditioning=p, **options))(
        jax.nn.softmax(first / 0.8)
    )
    np.testing.assert_allclose(second.logits[0, -length:], golden["conditioned_logits"], atol=1e-3)
    encoded = rms_norm(second.hidden[-1, 0, :-length], gemma.weights["final_norm"], 1e-6)
    np.testing.assert_allclose(encoded, golden["encoder_hidden"], atol=1e-3)


def test_golden_cases_past_the_window_and_with_an_early_end(gemma):
    check(small_engine(gemma), [CASES[4], CASES[8]])


@slow
def test_every_golden_case_alone_batched_and_preempted(gemma):
    engine = small_engine(gemma)
    for case in CASES:
        check(engine, [case])
    check(engine, CASES)
    check(tight := small_engine(gemma, num_pages=9), CASES)
    assert tight.stats.preemptions > 0


@slow
@pytest.mark.parametrize(
    "ways", [{"tensor": 2}, {"tensor": 4}, {"data": 2, "expert": 2, "tensor": 2}]
)
def test_golden_cases_on_a_mesh(ways):
    params = jetjax.load(FOLDER, dtype="float32", mesh=cpu_mesh(**ways))
    check(small_engine(params), [CASES[4], CASES[2]])


@slow
def test_the_engine_agrees_with_whole_passes_around_the_window(gemma):
    lengths = [1, WINDOW - 1, WINDOW, WINDOW + 1, 200]
    noise = np.array(ids(16))
    one_step = config(max_tokens=16, denoising_steps=1, sampler=EntropyRenoise(noise=[[noise]]))
    rows = np.array([[*ids(n), *noise, *[0] * (200 - n)] for n in lengths])
    logits = jetjax.logits(gemma, rows, lengths=np.add(lengths, 16))
    done = small_engine(gemma).generate(list(map(ids, lengths)), one_step)
    for got, row, length in zip(done, logits, lengths, strict=True):
        expected = jax.nn.log_softmax(row[length : length + 16] / 0.8)
        assert got.token_ids == expected.argmax(axis=1).tolist()
        np.testing.assert_allclose(got.logprobs, expected.max(axis=1), atol=1e-3)


def test_seeded_results_survive_sharing_batching_and_streaming(gemma):
    cfg, text = config(max_tokens=32, denoising_steps=4), ids(100)
    # Whole pages, a cached page and one token, and prefixes that end within the first window.
    prompts = [text, text[:96], text[:97], text[:17], text[:50] + ids(9)]
    expected = [small_engine(gemma).generate([prompt], cfg)[0] for prompt in prompts]
    engine = small_engine(gemma)
    got = [engine.generate([prompt], cfg)[0] for prompt in prompts]
    assert_same(got, expected)
    assert [each.metrics.cached_tokens for each in got] == [0, 96, 96, 16, 48]
    assert_same(engine.generate(prompts, [cfg] * 5), expected)
    updates = list(engine.stream([text], cfg, every_step=True))
    assert [token for update in updates for token in update.token_ids] == expected[0].token_ids
    assert (
        engine.generate([text], dataclasses.replace(cfg, seed=1))[0].token_ids != got[0].token_ids
    )


@slow
def test_sliding_layers_hold_only_their_window(gemma):
    cfg = config(max_tokens=48, denoising_steps=2, n=2)
    engine = small_engine(gemma, num_pages=256, max_sequences=2)
    sliding, full, *_ = (layer.shape[0] for layer in internals(engine).cache.layers)
    assert (sliding, full) == (44, 256)
    first = engine.generate([ids(1500)], cfg)
    assert engine.stats.preemptions == 0
    # The full layers still have this prefix, but the sliding ones have long since dropped it.
    [early, _] = engine.generate([ids(1500)[:300]], cfg)
    assert [each.metrics.cached_tokens for each in (*first, early)] == [0, 1488, 0]
    assert_same(
        first,
        small_engine(gemma, num_pages=256, max_sequences=2, prefix_cache=False).generate(
            [ids(1500)], cfg
        ),
    )


@slow
@pytest.mark.parametrize("sampler", ["low_confidence_static", EndLast("entropy_renoise")])
def test_other_samplers_and_templates_see_noise_for_masks(gemma, sampler):
    cfg = config(max_tokens=40, denoising_steps=4, sampler=sampler)
    prompts = [ids(30), ids(45), jetjax.Template(ids(5), jetjax.Hole(6), [7, 8], jetjax.Hole(12))]
    done = small_engine(gemma).generate(prompts, cfg)
    assert done[2].token_ids[6:8] == [7, 8]
    assert_same((tight := small_engine(gemma, num_pages=9)).generate(prompts, cfg), done)
    assert tight.stats.preemptions > 0


def test_a_canvas_needs_two_equal_steps_to_end_early(gemma):
    weights = jax.tree.map(jnp.zeros_like, gemma.weights)  # Token 0 is top at every step.
    sampler = EntropyRenoise(confidence_threshold=99)
    engine = small_engine(dataclasses.replace(gemma, weights=weights))
    configs = [config(sampler=sampler.replace(stability_threshold=n)) for n in (0, 1, 3)]
    assert [each.forward_passes for each in engine.generate([ids(5)] * 3, configs)] == [1, 2, 4]


def test_noise_is_uniform_and_fresh_at_each_step():
    stream, positions = (jnp.uint32(1), jnp.uint32(2)), jnp.arange(50_000)
    first, second = (np.asarray(noise_ids(stream, positions, jnp.int32(n), 10)) for n in (0, 1))
    np.testing.assert_allclose(np.bincount(first, minlength=10), 5000, rtol=0.06)
    assert 0.09 < np.mean(first == second) < 0.11


def test_the_real_config_fits_the_real_tensors_and_the_workload():
    path = GOLDEN / "configs" / "diffusiongemma-26B-A4B-it.json"
    real = jetjax.ModelConfig.from_dict(json.loads(path.read_text()))
    listed = json.loads(path.with_suffix(".tensors.json").read_text())
    wanted = {name: list(shape) for s in sources(real, listed) for name, shape in s.tensors.items()}
    assert wanted == {name: listed[name] for name in wanted}
    check_names("list", listed, wanted, real, read=None)
    assert (real.block_length, real.mask_token_id, real.stop_token_ids) == (256, None, (1, 106))
    workload = jetjax.ModelConfig.from_dict(GEMMA_26B)
    assert (weight_shapes(workload), workload.gemma) == (weight_shapes(real), real.gemma)


def test_the_config_as_transformers_saves_it_is_the_same_model():
    values = json.loads((GOLDEN / "diffusion_gemma/config.json").read_text())
    expected, text = ModelConfig.from_dict(values), values["text_config"]
    heads = {
        "head_dim": text.pop("global_head_dim"),
        "num_key_value_heads": text.pop("num_global_key_value_heads"),
    }
    text["per_layer_config"] = {"01": heads, "03": heads}
    assert ModelConfig.from_dict(values) == expected
    for layers in ({"01": heads}, {"00": heads}, {n: heads | {"sliding_window": 2} for n in "13"}):
        text["per_layer_config"] = layers
        with pytest.raises(ValueError, match="per_layer_config gives layer"):
            ModelConfig.from_dict(values)


def test_defaults_and_stops_are_the_checkpoints(gemma):
    own = jetjax.GenerationConfig.recommended(gemma)
    assert (own.sampler, own.denoising_steps) == (EntropyRenoise(), 48)
    assert jetjax.GenerationConfig().for_model(gemma.config).denoising_steps == 48
    assert gemma.config.stop_token_ids == (497, 501, 506)
    assert gemma.config.drawable_ids().all()
    with_noise = config(sampler=EntropyRenoise(noise=np.zeros((1, 2, 16), int)))
    assert hash(pickle.loads(pickle.dumps(with_noise))) == hash(with_noise)


def test_save_keeps_it(gemma, tmp_path):
    jetjax.save(gemma, tmp_path / "saved")
    loaded = jetjax.load(tmp_path / "saved", dtype="float32")
    assert loaded.config == gemma.config
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.weights, gemma.weights))


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x.png"}}]}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: jetjax.generate(p, ["a"], config(grammar=jetjax.Grammar.regex("a"))), "grammar"),
        (lambda p: jetjax.generate(p, ["a"], config(speculation="lookahead")), "Lookahead"),
        (lambda p: jetjax.generate(p, ["a"], config(cfg_scale=1)), "cfg_scale"),
        (lambda p: jetjax.generate(p, ["a"], config(block_length=257)), "block_length"),
        (lambda p: jetjax.generate(p, [IMAGE]), "text"),
        (
            lambda p: jetjax.generate(p, ["a"], config(sampler=EntropyRenoise(noise=[[[1]]]))),
            "noise",
        ),
        (lambda _: EntropyRenoise(noise=[1, 2]), "noise must be"),
        (lambda p: jetjax.score(p, ["a"], ["b"]), "score does not apply"),
        (lambda p: jetjax.diffusion_loss(p, [[1]], [[True]], jax.random.key(0)), "loss does not"),
        (
            lambda p: jetjax.replay(
                p, small_engine(p).generate([ids(5)], config(denoising_steps=2))
            ),
            "replay does not",
        ),
        (lambda p: jetjax.export(p, "unused"), "export does not apply"),
        (lambda _: jetjax.load(FOLDER, attention="full"), "do not apply"),
        (lambda _: jetjax.load(FOLDER, num_hidden_layers=2), "layer_types has 4"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(gemma, call, message):
    with pytest.raises(ValueError, match=message):
        call(gemma)


@slow
def test_canvases_that_fill_one_draw_need_the_head_only_once(gemma, monkeypatch):
    prompts = [ids(9, seed) for seed in range(8)]
    configs = [config(max_tokens=16, denoising_steps=3, seed=seed) for seed in range(8)]
    with small_engine(gemma, max_step_tokens=512) as engine:
        alone = [
            engine.generate([own], [cfg])[0] for own, cfg in zip(prompts, configs, strict=True)
        ]
        calls = record_programs(monkeypatch)
        assert_same(engine.generate(prompts, configs), alone)
    names = [call.name for call in calls]
    assert names.count("head") == names.count("advance") == 3
    assert "advance_with_logits" not in names
