"""Real Ray actors. Ray contacts outside addresses when it starts, so it gets loopback alone."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import jetjax

# With its own process ids too, so that nothing that Ray starts outlives the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_DATA_USAGE_CLUSTER_METRICS_DISABLED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it swaps 127.0.0.1 for the outward address.
}


@pytest.mark.slow
def test_two_actors_give_one_processs_results_even_if_one_is_killed(tmp_path, demo):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs unshare and ip, to make a network namespace")
    import pyarrow.parquet

    questions = [f"Shuffle: {' '.join('ABCDEFGH'[: 4 + number % 5])}" for number in range(40)]
    table = pyarrow.table({"id": range(41), "question": [*questions, "A " * 5000]})
    pyarrow.parquet.write_table(table, tmp_path / "questions.parquet")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Or it asks for cloud metadata.
    with tempfile.TemporaryDirectory() as short:  # The path of a socket must be short.
        own = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "JAX_PLATFORMS": "cpu"}
        own["PYTHONDONTWRITEBYTECODE"] = ""  # See `cluster.py`.
        done = subprocess.run(
            [*ISOLATED, sys.executable, Path(__file__).with_name("cluster.py")],
            cwd=tmp_path,
            env=os.environ | QUIET | own | {"PYTHONPATH": str(Path(__file__).parents[2])},
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("actor-*"))) >= 2

    chats = [[{"role": "user", "content": question}] for question in questions]
    expected = jetjax.generate(demo, chats, jetjax.GenerationConfig(max_tokens=64, seed=0))
    *rows, bad = pyarrow.parquet.read_table(tmp_path / "answers").sort_by("id").to_pylist()
    assert [(row["token_ids"], row["error"]) for row in rows] == [
        (completion.token_ids, None) for completion in expected
    ]
    assert "too long" in bad["error"]
