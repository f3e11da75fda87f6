"""`jetjax bench score`."""

import json

import pytest

import jetjax
from jetjax.bench.scoring import TASKS, matmul_flops
from jetjax.bench.workloads import SDAR_4B, SDAR_30B
from jetjax.cli import main
from tests.helpers import GOLDEN


def test_a_token_costs_twice_the_weights_that_it_meets():
    dense, sparse = map(jetjax.ModelConfig.from_dict, (SDAR_4B, SDAR_30B))
    assert matmul_flops(dense, 1, 0) == 2 * 36 * 2560 * (6144 + 4096 + 3 * 9728)
    assert matmul_flops(dense, 0, 1) == 2 * 151_936 * 2560
    assert matmul_flops(sparse, 1, 0) == 2 * 48 * 2048 * (5120 + 4096 + 128 + 8 * 3 * 768)


@pytest.mark.slow
def test_it_reports_each_shape(capsys):
    flags = ["--model", str(GOLDEN / "sdar"), "--shrink", "32", "--runs", "1", "--json"]
    assert main(["bench", "score", *flags]) == 0
    output = capsys.readouterr()
    results = json.loads(output.out)
    assert [result["workload"] for result in results] == list(TASKS)
    assert all(f"{result['tokens_per_second']:,.0f}" in output.err for result in results)
    ceilings = [result["flops"] / result["matmul_share"] for result in results]
    assert ceilings == pytest.approx(ceilings[:1] * 3)
