"""What `jetjax serve` makes of its flags, vLLM's among them. No server starts."""

import dataclasses
import logging
import shlex
from types import SimpleNamespace
from unittest import mock

import pytest

from jetjax import EngineConfig
from jetjax.cli import main
from tests.helpers import GOLDEN

MODEL = str(GOLDEN / "sdar")
CHAT = [{"role": "user", "content": "hi"}]


class Stop(Exception):
    pass


@pytest.fixture
def start(monkeypatch):
    """Runs the command until it would start the engine, and returns what it would start it with."""

    def open_server(load, limits, config, listener):
        logging.getLogger("jetjax.requests").info("a request")
        logging.getLogger("jetjax.load").info("the load")
        raise Stop(SimpleNamespace(load=load, limits=limits, config=config))

    monkeypatch.setattr("jetjax.server.running.open_server", open_server)

    def run(flags, *more):
        with pytest.raises(Stop) as stop:
            main(["serve", "--port", "0", *shlex.split(flags), *more])
        return stop.value.args[0]

    return run


def test_a_command_line_of_vllms_is_translated(start, capsys):
    started = start(
        "owner/name --max-model-len 32k --max_num_seqs=16 --max-num-batched-tokens 2K "
        "--block-size 16 --num-gpu-blocks-override 100 --no-enable-prefix-caching "
        "--kv-cache-dtype fp8_e4m3 -tp 2 --data-parallel-size 2 -pp 1 -q fp8 --dtype half "
        "--served-model-name first second --allowed-origins '[\"http://a.test\"]' "
        "--revision v2 --download-dir /models --hf-overrides '{\"block_length\": 16}' "
        "--trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes --seed 0"
    )
    assert started.limits == EngineConfig(
        max_length=32000,
        max_sequences=16,
        max_step_tokens=2048,
        page_size=16,
        num_pages=100,
        prefix_cache=False,
        cache_dtype="fp8",
    )
    config = started.config
    assert (config.name, config.aliases, config.origins) == ("first", ["second"], ["http://a.test"])
    notes = [line.split(" ", 1)[1] for line in capsys.readouterr().err.splitlines()]
    assert sum(note.startswith("WARNING") and " is ignored: " in note for note in notes) == 4

    with (
        mock.patch("jetjax.make_mesh", dict),
        mock.patch("jetjax.load", side_effect=Stop) as load,
        pytest.raises(Stop),
    ):
        started.load()
    load.assert_called_once_with(
        "owner/name",
        dtype="float16",
        mesh={"data": 2, "tensor": 2},
        quantize="fp8",
        adapter=None,
        revision="v2",
        cache_dir="/models",
        block_length=16,
    )


@pytest.mark.parametrize(
    "flags", ["a/b", "--model a/b", "a/b --max-model-len auto --kv-cache-dtype auto --dtype auto"]
)
def test_the_model_names_the_server_and_auto_leaves_the_defaults(start, flags):
    started = start(flags)
    assert (started.config.name, started.limits) == ("a/b", EngineConfig())


@pytest.mark.parametrize(
    ("flags", "lookahead"),
    [("", None), ("--speculation none", False), ("--speculation lookahead", True)],
)
def test_the_default_speculation_can_be_chosen(start, flags, lookahead):
    assert start(flags).config.lookahead is lookahead


@pytest.mark.parametrize(("method", "quantize"), [("int4", "int4"), ("awq_marlin", None)])
def test_quantization_names_a_method_or_the_checkpoints_own_format(start, capsys, method, quantize):
    started = start(f"a/b --quantization {method}")
    assert (f"--quantization {method} is ignored" in capsys.readouterr().err) == (not quantize)
    with mock.patch("jetjax.load", side_effect=Stop) as load, pytest.raises(Stop):
        started.load()
    assert load.call_args.kwargs["quantize"] == quantize


def test_the_share_of_the_gpu_is_claimed_and_a_different_one_is_reported(
    start, monkeypatch, capsys
):
    monkeypatch.setattr("jetjax.runtime.process.jax_has_started", lambda: False)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "")
    start("--gpu-memory-utilization 0.9")
    assert "WARNING" not in capsys.readouterr().err
    start("--gpu-memory-utilization 0.5")  # The first run has set the variable.
    assert "JAX takes 0.9 of each GPU and not 0.5" in capsys.readouterr().err


def test_a_chat_template_and_defaults_for_its_variables(start, tmp_path):
    (file := tmp_path / "own.jinja").write_text("\n{{ mood }}, {{ messages[0].content }}")
    defaults = '{"mood": "it\'s %} calm", "unused": [null, true]}'
    started = start(
        "", MODEL, "--chat-template", str(file), "--default-chat-template-kwargs", defaults
    )
    tokenizer = started.load().tokenizer
    assert tokenizer.text(tokenizer.chat_ids(CHAT)) == "\nit's %} calm, hi"
    assert tokenizer.text(tokenizer.chat_ids(CHAT, mood=False)) == "\nFalse, hi"
    with pytest.raises(ValueError, match="the chat template fails"):
        start("", MODEL, "--chat-template", "{% if %}").load()


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("", ["a request", "the load"]),
        ("--disable-uvicorn-access-log", ["the load"]),
        ("--disable-log-stats", ["a request"]),
        ("--uvicorn-log-level warning", []),
    ],
)
def test_the_log_can_be_made_quieter(start, capsys, flags, shown):
    start(flags)
    assert [line.split(" INFO ")[1] for line in capsys.readouterr().err.splitlines()] == shown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("a/b --model c/d", "one model can be served"),
        ("--served-model-name name a/b", "put MODEL before it"),
        ("--max-model-len 64 --engine max_length=32", "give max_length different values"),
        ("--max-model-len long", "expected a number such as 4096 or 32k"),
        ("--kv-cache-dtype fp8_e5m2", "choose from fp8"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--allowed-origins *", "expected a JSON list"),
        ("--chat-template missing.jinja", "there is no file missing.jinja"),
        ("--hf-overrides []", "takes a JSON object"),
        ("--hf-overrides '{\"mesh\": 1}'", "cannot set mesh"),
        ("--pipeline-parallel-size 2", "only 1 is supported: use --tensor-parallel-size"),
        ("--enable-lora", "--adapter merges"),
        ("--lora-modules a=b c=d", "--adapter merges"),
        ("--limit-mm-per-prompt=1", "unrecognized arguments"),
    ],
)
def test_what_cannot_be_honoured_gets_one_line(start, capsys, flags, cause):
    try:
        status = main(["serve", "--port", "0", *shlex.split(flags)])
    except SystemExit as error:
        status = error.code
    [line] = capsys.readouterr().err.splitlines()
    assert status in (1, 2)
    assert cause in line


@pytest.mark.parametrize("command", ["serve", "generate"])
def test_help_has_an_entry_with_a_default_for_each_engine_setting(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    for setting in dataclasses.fields(EngineConfig):
        assert f"\n  {setting.name} " in text
        assert "(default: " in setting.metadata["help"]
