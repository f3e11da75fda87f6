"""`jetjax bench` on small models, and its rooflines."""

import json
import time
from types import SimpleNamespace

import pytest

import jetjax
from jetjax.bench import chart, float8, speculation
from jetjax.bench.idle import Idleness
from jetjax.bench.roofline import Ceilings, floor_seconds
from jetjax.bench.workloads import WORKLOADS
from jetjax.cli import main
from tests.conftest import ON_GPU
from tests.helpers import GOLDEN, smollm2

MODEL = ["--model", str(GOLDEN / "sdar")]


@pytest.mark.slow
def test_bench_reports_a_table_json_and_a_chart(capsys, tmp_path):
    assert (
        main(["bench", "uneven", "single", *MODEL, "--shrink", "32", "--runs", "2", "--json"]) == 0
    )
    output = capsys.readouterr()
    results = json.loads(output.out)
    assert [result["workload"] for result in results] == ["single", "uneven"]
    for result in results:
        assert f"{result['tokens_per_second']:,.0f}" in output.err
        assert result["tokens_per_second"] == pytest.approx(sum(result["runs"]) / 2)
        share = result["tokens_per_second"] / result["roofline_tokens_per_second"]
        assert result["roofline_share"] == pytest.approx(share)
        assert result["compilations_while_timed"] == 0
        assert (result["peak_memory_bytes"] is not None) == ON_GPU
    (saved := tmp_path / "results.json").write_text(output.out)
    chart.main([str(picture := tmp_path / "chart.svg"), str(saved)])
    assert all(f">{each['tokens_per_second']:,.0f}<" in picture.read_text() for each in results)


def test_idle_time_comes_from_the_drivers_samples_of_the_right_card(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\nprintf "0\\n0\\n0\\n90\\n100\\n"; echo "$@" > {tmp_path}/asked; exec sleep 60'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    idleness, asked = Idleness(), tmp_path / "asked"
    with idleness.watch(SimpleNamespace(platform="gpu", local_hardware_id=1)):
        while not (asked.exists() and asked.read_text()):
            time.sleep(0.01)
    assert "--id=5" in asked.read_text()
    assert idleness.share == pytest.approx(0.05)


@pytest.mark.slow
def test_bench_times_a_start_and_float8(capsys):
    assert main(["bench", "fp8", "start", *MODEL, "--shrink", "32", "--runs", "1", "--json"]) == 0
    output = capsys.readouterr()
    cold, cached, rounded = json.loads(output.out)
    assert [each["workload"] for each in (cold, cached, rounded)] == ["cold", "cached", "fp8"]
    assert f"{cold['seconds']:.1f}" in output.err
    assert "weights, fp8" in output.err


@pytest.mark.slow
def test_float8_costs_smollm2_a_little_perplexity(capsys):
    smollm2()
    float8.main(["perplexity", "--windows", "2"])
    rows = capsys.readouterr().out.splitlines()[1:]
    exact, cache, weights, both, int4 = (float(row.split()[1]) for row in rows)
    assert 1 < exact < 30
    assert abs(cache / exact - 1) < 0.01
    assert all(0 < abs(rounded / exact - 1) < 0.1 for rounded in (weights, both))
    assert weights < int4 < 1.5 * exact


@pytest.mark.slow
def test_bench_runs_any_workload_in_float8(capsys):
    flags = ["--quantize", "fp8", "--cache-dtype", "fp8", *MODEL, "--shrink", "32", "--runs", "1"]
    assert main(["bench", "single", *flags]) == 0
    assert "weights, fp8" in capsys.readouterr().out
    assert main(["bench", "score", *flags]) != 0
    assert "do not apply to score" in capsys.readouterr().err


@pytest.mark.slow
def test_bench_times_the_first_hour(capsys):
    assert main(["bench", "first-hour", *MODEL, "--shrink", "64", "--json"]) == 0
    *calls, total = json.loads(capsys.readouterr().out)
    assert total["seconds"] == pytest.approx(sum(call["seconds"] for call in calls))
    assert all(call["tokens"] for call in calls)
    assert [call["compilations"] for call in calls if "again" in call["workload"]] == [0] * 7


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("moe", "sdar_moe"), ("llada-dual", "llada")])
def test_bench_runs_the_other_families(capsys, name, family):
    options = ["--model", str(GOLDEN / family), "--shrink", "32", "--runs", "1", "--json"]
    assert main(["bench", name, *options]) == 0
    output = capsys.readouterr()
    [result] = json.loads(output.out)
    assert 0 < result["roofline_share"] < 1
    assert ("experts hit" in output.err) == (name == "moe") == (result["experts_hit"] is not None)


@pytest.mark.slow
def test_the_speculation_report_compares_each_method_with_plain_decoding(capsys):
    speculation.main(["demo", "--count", "2"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(rows) == 20
    assert {row[-1] for row in rows if row[3] == "lookahead"} == {"2"}


@pytest.mark.slow
def test_bench_sets_a_grammar_beside_free_steps_of_as_many_tokens(capsys):
    assert main(["bench", "grammar", *MODEL, "--shrink", "8", "--runs", "1", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert [result["workload"] for result in results] == ["open strings", "short strings"]
    for result in results:
        own, free = result["constrained"], result["free"]
        assert own["tokens"] == pytest.approx(free["tokens"], rel=0.1)
        assert own["tokens"] > 16 * 4 > free["new_tokens"] >= 16


@pytest.mark.slow
def test_bench_reports_speculation_and_the_rejection_kernel(capsys):
    names = ["single-lookahead", "rejection"]
    assert main(["bench", *names, *MODEL, "--shrink", "32", "--runs", "1", "--json"]) == 0
    output = capsys.readouterr()
    workload, *kernels = json.loads(output.out)
    assert f"speculating in {workload['speculating_share']:.0%} of passes" in output.err
    assert 0 < workload["acceptance_rate"] < 1
    # Without speculation, each of its tokens would take a step.
    assert workload["step_seconds"] * workload["tokens_per_second"] > 1
    assert len(kernels) == 3
    assert all(f"{each['seconds'] * 1e6:,.0f} us" in output.err for each in kernels)


@pytest.mark.parametrize(
    ("name", "roofline"),
    [("batch", 14_160), ("two-step", 23_500), ("long", 4_920), ("single", 529), ("moe", 8_000)],
)
def test_the_h200_rooflines(name, roofline):
    workload = WORKLOADS[name]
    model = jetjax.ModelConfig.from_dict(workload.model)
    prompts, configs = workload.sample(0, model)
    cfg = configs[0].for_model(model)
    steps = [1 + index * cfg.denoising_steps // 4 for index in range(cfg.max_tokens)]
    completion = SimpleNamespace(
        prompt_token_ids=prompts[0], config=cfg, steps=steps, cut_steps=[], forward_passes=steps[-1]
    )
    seconds = floor_seconds(model, 2, [completion] * len(prompts), 128, Ceilings(790e12, 4.3e12))
    assert len(prompts) * len(steps) / seconds == pytest.approx(roofline, rel=0.01)


def test_random_prompts_hold_every_id_but_the_mask(sdar):
    prompts, _ = WORKLOADS["batch"].sample(0, sdar.config)
    drawn = {token for prompt in prompts for token in prompt}
    assert drawn == set(range(sdar.config.vocab_size)) - {sdar.config.mask_token_id}


def test_the_roofline_reads_only_the_experts_that_were_hit():
    model = jetjax.ModelConfig.from_dict(WORKLOADS["single-llada2"].model)
    cfg = jetjax.GenerationConfig().for_model(model)
    completion = SimpleNamespace(
        prompt_token_ids=[], config=cfg, steps=[1] * 32, cut_steps=[], forward_passes=1
    )
    every, some = (
        floor_seconds(model, 2, [completion], 1, Ceilings(1e30, 1), experts_hit=hit)
        for hit in (None, 50)
    )
    assert every - some == pytest.approx(19 * (256 - 50) * 3 * 512 * 2048 * 2)


@pytest.mark.slow
def test_bench_times_the_gradient_with_and_without_lora(capsys):
    flags = ["--model", str(GOLDEN / "sdar"), "--shrink", "32", "--runs", "1", "--json"]
    assert main(["bench", "replay", "loss", *flags]) == 0
    whole, adapted, *losses = json.loads(capsys.readouterr().out)
    assert (whole["workload"], adapted["workload"]) == ("replay", "replay-lora")
    assert 0 < adapted["gradient_bytes"] < whole["gradient_bytes"]
    assert [loss["workload"] for loss in losses] == ["loss-512", "loss-1024"]
    assert all(0 < loss["matmul_share"] < 1 for loss in losses)
