"""`jetjax generate` on prompts, `jetjax info`, and mistakes."""

import jax
import pytest

import jetjax
from jetjax.cli import main
from tests.helpers import GOLDEN, config, small_engine

MODEL = ["--model", str(GOLDEN / "sdar")]


@pytest.mark.parametrize("raw", [False, True])
def test_generate_prints_each_completion_in_order(sdar, capsys, raw):
    texts = ["a long first prompt, to finish last", "hi", "there"]
    options = ["--max-tokens", "12", "--seed", "0", "--top-k", "9", "--dtype", "float32"]
    assert main(["generate", *MODEL, *options, "--ignore-eos", *["--raw"] * raw, *texts]) == 0
    prompts = texts if raw else [[{"role": "user", "content": text}] for text in texts]
    expected = jetjax.generate(sdar, prompts, config(top_k=9))
    assert capsys.readouterr().out == "".join(f"{completion.text}\n" for completion in expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "--model", "/no/such/folder", "hi"], "/no/such/folder"),
        (["generate", *MODEL, "--sampler", "best", "hi"], "unknown sampler 'best'"),
        (["generate", *MODEL, "--top-p", "2", "hi"], "top_p"),
        (["generate", *MODEL, "hi", ""], "prompt 1 is empty"),
        (["generate", *MODEL, "--cache", "dual", "hi"], "cache='dual' does not apply"),
        (["generate", *MODEL, "--mesh-tensor", "99", "hi"], "need 99 devices"),
        (["generate", *MODEL], "give a prompt or --input"),
        (["generate", *MODEL, "--input", "a", "hi"], "not both"),
        (["generate", *MODEL, "--input", "/no/such/file"], "there is no file /no/such/file"),
        (["generate", *MODEL, "--output", ".", "hi"], "is a folder"),
        (["generate", *MODEL, "--output", "-", "--watch", "hi"], "--watch cannot be combined"),
        (["generate", *MODEL, "--engine", "pages=3", "hi"], "unknown --engine setting 'pages'"),
        (["generate", *MODEL, "--engine", "num_pages=few", "hi"], "num_pages must be a whole"),
        (["chat", *MODEL, "--cache", "dual"], "cache='dual' does not apply"),
        (["info", "--model", "/no/such/folder"], "/no/such/folder"),
        (["bench", "fastest"], "unknown workload 'fastest'"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, cause):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_an_unknown_flag_gets_one_line_too(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "--max-tokens", "many", "hi"])
    [line] = capsys.readouterr().err.splitlines()
    assert "--max-tokens: invalid int value: 'many'" in line


def test_samples_are_printed_in_order_from_an_engine_of_a_given_size(sdar, capsys):
    options = ["--max-tokens", "12", "--seed", "0", "--dtype", "float32", "--ignore-eos", "--raw"]
    assert (
        main(
            ["generate", *MODEL, *options, "-n", "2", "--engine=max_length=16", "a b c d e f", "g"]
        )
        == 0
    )
    expected = small_engine(sdar, max_length=16).generate(["a b c d e f", "g"], config(n=2))
    assert len(expected[0].token_ids) < len(expected[2].token_ids)
    assert capsys.readouterr().out == "".join(f"{completion.text}\n" for completion in expected)


def test_info_names_the_backend_that_an_engine_takes(sdar, capsys):
    assert main(["info", *MODEL, "--dtype", "float32"]) == 0
    shown = {line[:19].strip(): line[19:] for line in capsys.readouterr().out.splitlines()}
    stats = small_engine(sdar).stats
    assert shown["backend"] == f"{stats.backend}, because {stats.backend_reason}"
    assert (shown["jetjax"], shown["jax"]) == (jetjax.__version__, jax.__version__)
    assert shown["devices"] == f"{jax.local_device_count()} x {jax.devices()[0].device_kind}"
    assert f"{sum(weight.size for weight in jax.tree.leaves(sdar)):,} weights" in shown["model"]
    assert main(["info"]) == 0
    assert "4,411,424,256 weights" in capsys.readouterr().out
