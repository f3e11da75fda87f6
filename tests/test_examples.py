"""Each script in examples/, at a tiny size: unbroken, and killed and run again."""

import dataclasses
import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jetjax

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
OPTIONS = ["--steps=6", "--every=2", "--batch=2", "--rank=2", "--held-out=3"]
# Runs a script, which dies while it writes its second checkpoint.
KILLED = """
import os, runpy, signal, sys
from orbax.checkpoint import CheckpointManager

save = CheckpointManager.save

def save_and_die(manager, step, **options):
    save(manager, step, **options)
    if step == 4:
        os.kill(os.getpid(), signal.SIGKILL)

CheckpointManager.save = save_and_die
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run_script(*command):
        monkeypatch.setattr(sys, "argv", list(map(str, command)))
        runpy.run_path(sys.argv[0], run_name="__main__")
        return capsys.readouterr().out

    return run_script


@pytest.fixture
def run_both_ways(run, tmp_path):
    """Returns the unbroken run's held-out losses, and the model that it made."""

    def run_script(name, model, records, *options):
        data = tmp_path / "data.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        command = [ROOT / "examples" / name, *OPTIONS, *options, model, data]
        unbroken = run(*command, tmp_path / "unbroken")
        killed = subprocess.run(
            [sys.executable, "-c", KILLED, *command, tmp_path / "resumed"],
            env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'examples'}"},
            capture_output=True,
            text=True,
        )
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        with pytest.raises(SystemExit, match="has another seed"):
            run(*command, tmp_path / "resumed", "--seed=1")
        resumed = run(*command, tmp_path / "resumed")
        assert re.search("Resuming from step [24]", resumed)
        assert re.findall("step 6:.*", resumed) == re.findall("step 6:.*", unbroken) != []

        wanted, got = (
            load_file(tmp_path / each / "adapter/adapter_model.safetensors")
            for each in ("unbroken", "resumed")
        )
        np.testing.assert_equal(got, wanted)
        assert all(tensor.any() for tensor in got.values())
        losses = list(map(float, re.findall(r"held-out loss ([\d.]+)", unbroken)))
        return losses, jetjax.load(tmp_path / "unbroken/adapter")

    return run_script


def tiny(demo, model_type):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    values = {"model_type": model_type, "vocab_size": 512, "num_attention_heads": 2, **shape}
    return jetjax.init(values, tokenizer=demo.tokenizer, dtype="float32")


def test_fine_tuning(run_both_ways, demo, tmp_path):
    jetjax.export(tiny(demo, "sdar"), tmp_path / "model")
    answer = {"role": "assistant", "content": "1, 2"}
    records = [{"messages": [{"role": "user", "content": f"{n}?"}, answer]} for n in range(12)]
    options = ["--length=48", "--learning-rate=0.03"]
    losses, _ = run_both_ways("finetune.py", tmp_path / "model", records, *options)
    assert losses[-1] < losses[0]


def test_grpo(run_both_ways, demo, tmp_path):
    jetjax.export(tiny(demo, "sdar"), tmp_path / "model")
    records = [{"prompt": f"{n}?", "answer": "the quick brown fox"} for n in range(8)]
    options = ["--group=4", "--max-tokens=4", "--learning-rate=0.03"]
    losses, _ = run_both_ways("grpo.py", tmp_path / "model", records, *options)
    assert len(set(losses)) == 4


def test_converting(run_both_ways, demo, tmp_path):
    # With no layers to speak of, this model writes "7" after the prompt's line break, and ends.
    teacher = tiny(demo, "llama")
    [line_break], [seven] = map(demo.tokenizer.continuation_ids, "\n7")
    embedding, head = np.array(teacher.weights["embedding"]), np.array(teacher.weights["head"])
    embedding[[line_break, seven]] = head[[seven, demo.tokenizer.eos_token_id]] = np.eye(2, 32)
    weights = teacher.weights | {"embedding": embedding, "head": head}
    jetjax.export(dataclasses.replace(teacher, weights=weights), tmp_path / "model")

    records = [{"prompt": f"{n}?"} for n in range(12)]
    options = ["--length=64", "--learning-rate=0.03"]
    losses, student = run_both_ways("convert.py", tmp_path / "model", records, *options)
    assert np.less(losses[-4:], losses[:4]).all()
    family = student.config.family
    assert (family.attention, family.shifted) == ("block_causal", False)
    assert jetjax.GenerationConfig().for_model(student.config).sampler == "causal_waterfall"
    lines = (tmp_path / "unbroken/answers/000000000.jsonl").read_text().splitlines()
    assert [json.loads(line)["messages"][-1]["content"] for line in lines] == ["7"] * 12
