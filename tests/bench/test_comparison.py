"""The comparison with LMDeploy and the timing of a server's start, with fake processes."""

import json
import os
import sys

import pytest

from jetjax.bench import server_start
from jetjax.bench.comparison import jetjax_worker, run
from jetjax.bench.comparison.workloads import WORKLOADS, groups_of, rounds_of
from jetjax.cli import main
from tests.helpers import GOLDEN, ids

# It writes what it does to a shared file. A call takes it `seconds`, and it fails on one length.
FAKE_WORKER = """
import json, sys, time
name, seconds, fatal_length, events, folder, descriptor = sys.argv[1:]
pipe, events = open(int(descriptor), "w", buffering=1), open(events, "a", buffering=1)
start = json.load(open(folder + "/start.json"))
print("noise from a library")
print(name, "ready", file=events)
print(json.dumps({"ready_at": time.time()}), file=pipe)
for call in map(json.loads, sys.stdin):
    settings = call["settings"]
    assert settings["block_length"] == start["block_length"]
    if settings["max_tokens"] == int(fatal_length):
        sys.exit("the card is on fire")
    print(name, call["prompts"], file=events)
    tokens = len(call["prompts"]) * settings["n"] * settings["max_tokens"]
    print(json.dumps({"tokens": tokens, "seconds": float(seconds)}), file=pipe)
"""


@pytest.fixture
def compare(monkeypatch, tmp_path, capsys):
    """Runs the command. Returns its results by workload, its table, and the workers' events."""

    def compare(*flags, fatal_length=0):
        def command(name, seconds, fatal):
            arguments = (name, seconds, fatal, tmp_path / "events")
            return [sys.executable, "-S", "-c", FAKE_WORKER, *map(str, arguments)]

        fakes = {"lmdeploy": command("L", 2, fatal_length), "jetjax": command("J", 1, 0)}
        monkeypatch.setattr(run, "worker_commands", lambda names, _: {n: fakes[n] for n in names})
        common = ["--model", str(GOLDEN / "sdar"), "--shrink", "32", "--json"]
        assert main(["bench", "lmdeploy", *common, *flags]) == 0
        output = capsys.readouterr()
        results = {result["workload"]: result for result in json.loads(output.out)}
        return results, output.err, (tmp_path / "events").read_text().splitlines()

    return compare


def test_engines_warm_up_together_and_get_the_same_new_prompts_in_turn(compare):
    results, table, events = compare("--only", "single", "block-32", "fp8-single", "--runs", "2")
    assert all(event.endswith("ready") for event in events[:6])
    engines, prompts = zip(*(event.split(" ", 1) for event in events[6:]), strict=True)
    assert engines == ("L", "J") * 6
    assert prompts[::2] == prompts[1::2]
    assert len(set(prompts)) == 6
    assert [results["single"][key] for key in ("lmdeploy", "jetjax", "ratio")] == [4, 8, 2]
    assert results["geometric mean"]["ratio"] == pytest.approx(2)
    assert results["geometric mean"]["of"] == ["single", "block-32"]
    assert ["single", "4", "8", "2.00"] in [row.split() for row in table.splitlines()]


def test_a_worker_that_fails_leaves_gaps_and_says_why(compare):
    results, table, _ = compare("--only", "single", "greedy", "8", fatal_length=16)
    assert [results[name]["ratio"] for name in ("single", "greedy", "8")] == [2, None, None]
    assert results["8"]["jetjax"] == 8
    assert results["geometric mean"]["of"] == ["single"]
    assert table.count("the card is on fire") == 1


def test_one_engine_can_run_alone(compare):
    results, _, events = compare("--only", "rollouts", "--engines", "jetjax")
    assert [(each["jetjax"], each["lmdeploy"]) for each in results.values()] == [(128, None)]
    assert {event[0] for event in events} == {"J"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["lmdeploy"], "--lmdeploy-python must name"),
        (["lmdeploy", "--lmdeploy-python", "/no/such/python"], "/no/such/python"),
        (["single", "--only", "8"], "apply to lmdeploy alone"),
    ],
)
def test_mistakes_are_refused_before_any_process_starts(capsys, flags, words):
    assert main(["bench", *flags, "--model", str(GOLDEN / "sdar")]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("card_bytes", "count"), [(150e9, 2), (85e9, 3)])
def test_the_engines_of_a_round_fit_the_card(card_bytes, count):
    room = 0.46 * card_bytes
    rounds = rounds_of(groups_of(WORKLOADS), room)
    assert len(rounds) == count
    names = [name for groups in rounds for group in groups for name in group.workloads]
    assert sorted(names) == sorted(WORKLOADS)
    for groups in rounds:
        assert len(groups) == 1 or sum(group.process_bytes for group in groups) <= room


def test_jetjaxs_worker_counts_every_sample_and_compiles_nothing_while_timed(sdar, monkeypatch):
    monkeypatch.setattr("jetjax.init", lambda *_, **__: sdar)
    monkeypatch.setattr(jetjax_worker, "_FEWEST_SEQUENCES", 8)
    calls = [{"prompts": [ids(9, n)], "settings": {"n": 2, "max_tokens": 5}} for n in (0, 1)]
    start = {"model": {}, "float8": False, "backend": "auto", "warm_up": calls[:1]}
    start |= {"max_sequences": 2, "max_length": 64, "num_pages": 8}
    ready, timed = jetjax_worker.answers(start, calls[1:])
    assert list(ready) == ["ready_at"]
    assert (timed["tokens"], timed["compilations"]) == (10, 0)


def test_a_servers_first_request_goes_to_the_port_in_its_log(monkeypatch):
    def time_server(code):
        command = [sys.executable, "-S", "-c", f"import sys; {code}"]
        return server_start.time_server("cold", command, dict(os.environ), {"prompt": [1]})

    asked = []
    monkeypatch.setattr(server_start.clients, "stream", lambda *a: asked.append(a) or ([1, 3], 8))
    lines = "listening at http://127.0.0.1:7\\njetjax: ready at http://127.0.0.1:7"
    result = time_server(f"print('{lines}', file=sys.stderr)")
    assert asked == [(7, {"prompt": [1]})]
    assert 0 < result.listening_seconds <= result.ready_seconds
    assert result[3:] == (result.ready_seconds + 1, result.ready_seconds + 3)
    with pytest.raises(ValueError, match="did not start: no memory"):
        time_server("sys.exit('no memory')")
