"""`jetjax chat`."""

import functools
import io
import re
import sys

import pytest

import jetjax
from jetjax.cli import main
from jetjax.speculation import Lookahead
from tests.helpers import GOLDEN, config, intercept
from tests.scripted import script

FLAGS = ["--model", str(GOLDEN / "sdar"), "--dtype", "float32", "--ignore-eos", "--seed", "0"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(monkeypatch):
    """Runs the command on what a user types, and returns the conversations that the model saw."""
    seen, stream = [], jetjax.Engine.stream

    def recording(engine, prompts, cfg):
        seen.append([message["content"] for message in prompts[0]])
        return stream(engine, prompts, cfg)

    def run(typed, *flags, kind=io.StringIO, status=0):
        monkeypatch.setattr("sys.stdin", kind(typed))
        assert main(["chat", *FLAGS, "--max-tokens", "4", *flags]) == status
        return seen

    monkeypatch.setattr(jetjax.Engine, "stream", recording)
    return run


def answer(params, *contents):
    roles = ["system", *["user", "assistant"] * 2]
    messages = [
        {"role": role, "content": text} for role, text in zip(roles, contents, strict=False)
    ]
    return jetjax.generate(params, [messages], config(max_tokens=4))[0].text


@pytest.mark.slow
def test_each_turn_sees_the_earlier_ones_until_a_reset(chat, sdar, capsys):
    seen = chat("hi\n\ntwo\\\nlines\n/reset\n/what\nnew\n/exit\nnever\n", "--system", "S")
    first = answer(sdar, "S", "hi")
    assert seen == [["S", "hi"], ["S", "hi", first, "two\nlines"], ["S", "new"]]
    output = capsys.readouterr()
    assert output.out == "".join(f"{answer(sdar, *contents)}\n" for contents in seen)
    assert "/reset starts anew" in output.err
    assert "cut at 4 tokens" in output.err


def test_a_full_context_drops_the_first_turns_and_says_so(chat, capsys):
    seen = chat("a\nb\nc\nd\ne", "--engine", "max_length=64")
    assert [contents[-1] for contents in seen] == list("abcde")
    assert 1 < len(seen[-1]) < 9
    assert "the context is full" in capsys.readouterr().err


def test_a_max_tokens_beyond_the_context_leaves_room_for_earlier_turns(chat):
    seen = chat("a\nb\n", "--engine", "max_length=128", "--max-tokens", "9999", "--stop", "e")
    assert [len(contents) for contents in seen] == [1, 3]


def test_ctrl_c_drops_a_message_that_is_being_typed(chat):
    class Interrupted(Terminal):
        def readline(self):
            if (line := super().readline()) == "^C\n":
                raise KeyboardInterrupt
            return line

    assert chat("half\\\n^C\nwhole\n", kind=Interrupted) == [["whole"]]


def test_bytes_that_are_not_text_are_named(chat, capsys):
    chat(b"caf\xe9\n".decode(errors="surrogateescape"), status=1)
    assert capsys.readouterr().err.endswith("it holds bytes that are not UTF-8 text\n")


def test_closed_streams_are_no_error(monkeypatch):
    for name in ("stdin", "stdout"):
        monkeypatch.setattr(sys, name, None)
    assert main(["chat", *FLAGS]) == 0
    sys.stdin.close()
    sys.stdout.close()


def test_in_a_terminal_it_outlives_ctrl_c_and_a_message_that_is_too_long(chat, monkeypatch, capsys):
    interrupts = [KeyboardInterrupt]

    def once():
        if interrupts:
            raise interrupts.pop()

    intercept(monkeypatch, "report", before=once)
    typed = f"stopped\n{'long ' * 99}\nlast\n"
    assert chat(typed, "--engine", "max_length=64", kind=Terminal)[-1] == ["last"]
    said = capsys.readouterr().err
    assert "jetjax: stopped" in said
    assert "the conversation is too long" in said
    chat(typed, "--engine", "max_length=64", status=1)


@pytest.mark.slow
def test_the_demo_model_gets_one_question_at_a_time(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Sort: 4, 2, 9\nSort: 9, 8, 1\n"))
    assert main(["chat", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "2, 4, 9\n1, 8, 9\n"


def test_reasoning_goes_to_stderr_and_is_no_part_of_the_answer(chat, sdar, monkeypatch, capsys):
    cfg = script(sdar, "<think>\nAdd them.\n</think>\n\nFour.")
    monkeypatch.setattr("jetjax.cli.options.generation_config", lambda *_: cfg)
    assert chat("a\nb\n")[-1] == ["a", "Four.", "b"]
    assert capsys.readouterr() == ("Four.\n" * 2, "Add them.\n\n" * 2)


def test_an_answer_without_a_limit_runs_to_the_end_of_the_context(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    assert main(["chat", *FLAGS, "--engine", "max_length=320", "--denoising-steps", "1"]) == 0
    assert int(re.search(r"cut at (\d+) tokens", capsys.readouterr().err)[1]) > 290


@pytest.mark.parametrize(
    ("flags", "method"),
    [((), Lookahead()), (("--speculation", "none"), None), (("--cfg-scale", "1"), None)],
)
def test_lookahead_is_the_default_where_it_applies(chat, monkeypatch, flags, method):
    configs = []
    as_on_a_gpu = functools.partialmethod(jetjax.Engine.with_lookahead, on_cpu_too=True)
    monkeypatch.setattr(jetjax.Engine, "with_lookahead", as_on_a_gpu)
    monkeypatch.setattr(jetjax.Engine, "stream", lambda _, __, cfg: configs.append(cfg) or [])
    chat("hi\n", *flags)
    assert [cfg.speculation for cfg in configs] == [method]
