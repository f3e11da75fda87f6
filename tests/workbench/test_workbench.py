"""Showing completions, watching them, and comparing samplers."""

import dataclasses
import html
import io
import re
import sys

import pytest

import jetjax
from jetjax import samplers
from jetjax.cli import main
from jetjax.workbench.watch import _frames, watch
from tests.helpers import config, golden_model, ids, logits_with, with_fixed_logits


def test_token_texts_join_to_the_text(sdar):
    text = "naïve 日本語 🙂 ok"
    tokens = sdar.tokenizer.prompt_ids(text)
    texts = sdar.tokenizer.token_texts([*tokens, 498])
    assert "".join(texts) == text + "<|im_end|>"
    assert len(texts) == len(tokens) + 1
    assert "" in texts


@pytest.fixture(scope="module")
def completion(sdar):
    cfg = config(sampler="anti_sequential", max_tokens=7)
    return jetjax.generate(sdar, [ids(6)], cfg)[0]


def colors(page):
    return re.findall(r'background:(rgb[^;]*);[^>]*title="token', page)


def test_a_completion_is_coloured_by_the_step_within_its_block(completion):
    assert completion.steps == [2, 1, 6, 5, 4, 3, 10]
    second, first, *later = colors(completion._repr_html_())
    assert later[2:4] == [second, first]
    assert len(set(later)) == 4
    assert later[4] == later[0]


def test_a_completion_is_coloured_by_confidence(completion):
    figures = dataclasses.replace(completion, logprobs=[0, -9] * 3 + [0])
    got = colors(jetjax.show([figures], color="confidence")._repr_html_())
    assert got == got[:2] * 3 + got[:1]
    assert got[0] != got[1]
    with pytest.raises(ValueError, match="unknown color"):
        jetjax.show(completion, color="red")


def test_model_text_is_escaped(completion):
    texts = ["<script>", "alert(1)", "</span>", '"', "&amp;", "$x$", "<img src=x>"]
    page = dataclasses.replace(completion, token_texts=texts)._repr_html_()
    assert set(re.findall(r"</?(\w+)", page)) == {"div", "span"}
    assert "$x$" not in page
    assert html.unescape(re.sub(r"<[^>]*>", "", page)).startswith("".join(texts))


def test_every_step_of_a_stream_shows_the_block(sdar, completion):
    updates = list(jetjax.stream(sdar, [ids(6)], completion.config, every_step=True))
    tokens = completion.token_ids
    assert len(updates) == completion.forward_passes
    assert [(update.token_ids, list(update.block)) for update in updates[:4]] == [
        ([], [None, tokens[1]]),
        (tokens[:2], []),
        ([], [None, None, None, tokens[5]]),
        ([], [None, None, *tokens[4:6]]),
    ]
    assert "".join(update.text for update in updates) == completion.text


def test_the_command_watches_the_demo_model_by_default(capsys):
    options = ["--watch", "--temperature", "0", "--sampler", "sequential", "--dtype", "float32"]
    assert main(["generate", *options, "Sort: 3, 1, 2", "2 + 5"]) == 0
    output = capsys.readouterr()
    assert "toy" in output.err
    lines = output.out.splitlines()
    assert re.fullmatch(r" +2  1,░+", lines[2])
    assert lines.index("1, 2, 3") < lines.index("> 2 + 5") < lines.index("2+5+0=7, so 7")


def test_a_terminal_is_redrawn_but_not_driven_by_the_model(sdar, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    [bell] = sdar.tokenizer.prompt_ids("\a")
    params = with_fixed_logits(sdar, logits_with({bell: 0}))
    updates = jetjax.stream(params, [ids(4)], config(sampler="sequential"), every_step=True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    watch(updates, ["[bold]"], sdar.tokenizer, 0)
    written = terminal.getvalue()
    assert written.count("\x1b[2K") >= 12
    plain = re.sub(r"\x1b\[[\d;]*m", "", written)
    assert all(text in plain for text in (r"\x07░░░", "[bold]", r"\x07" * 12))
    assert "\a" not in written


def test_a_comparison_reports_what_generate_gives(sdar):
    params = with_fixed_logits(sdar, logits_with({0: 2, 1: 0}))
    sweep = [samplers.LowConfidenceDynamic(threshold) for threshold in (0.5, 0.95)]
    result = jetjax.compare_samplers(
        params,
        [ids(4), ids(8)],
        {"<sweep>": sweep, "short": config(max_tokens=4, denoising_steps=2, sampler="sequential")},
        lambda completion: completion.prompt_index == 1,
        config(temperature=0, n=2),
    )
    assert [row[2:6] for row in result.rows] == [
        (0.5, pytest.approx(0.5), passes, speed) for passes, speed in ((3, 4), (12, 1), (2, 2))
    ]
    assert str(result).splitlines()[1].split()[:-1] == [
        *("<sweep>", "threshold=0.5"),
        *("0.500", "0.500", "3.0", "4.00", "0%", "26"),
    ]
    curves = result.plot().axes[0].containers
    assert [(c.get_label(), list(c[0].get_xdata())) for c in curves] == [
        ("<sweep> (threshold)", [3, 12]),
        ("short", [2]),
    ]
    assert re.search(r"&lt;sweep&gt;.*<img .*base64,iVBOR", result._repr_html_())


def test_samplers_are_compared_under_one_seed_at_each_step_count(sdar):
    result = jetjax.compare_samplers(
        sdar,
        [ids(4)],
        ["sequential", "sequential"],
        lambda completion: sum(completion.token_ids),
        config(seed=None),
        denoising_steps=[1, 4],
    )
    assert [(row.sampler, row.setting, row.forward_passes) for row in result.rows] == [
        (name, f"steps={steps}", 3 * steps)
        for name in ("sequential", "sequential #2")
        for steps in (1, 4)
    ]
    assert [row.accuracy for row in result.rows[:2]] == [row.accuracy for row in result.rows[2:]]


def test_a_sweep_at_several_step_counts_makes_a_curve_for_each_point(sdar):
    never = [
        samplers.SequentialFirst(lambda block: block.step < 0 * block.index, n) for n in (0, 99)
    ]
    result = jetjax.compare_samplers(
        sdar, [ids(4)], [never], bool, config(), denoising_steps=[2, 4]
    )
    assert [(row.sampler, row.setting, row.idle_share) for row in result.rows] == [
        ("SequentialFirst, tokens=0", "steps=2", 0.5),
        ("SequentialFirst, tokens=0", "steps=4", 0.75),
        ("SequentialFirst, tokens=99", "steps=2", 0),
        ("SequentialFirst, tokens=99", "steps=4", 0),
    ]


def test_mistakes_in_a_comparison_are_named(sdar):
    def broken(block):
        return block.entropy

    for prompts, entries, score, message in [
        (["hi"], ["sequential", broken], pytest.fail, "broken: the sampler cannot be used"),
        (["hi"], [], len, "nothing to compare"),
        ([], ["random"], len, "no prompts"),
        (["hi"], ["random"], None, "score must be a function"),
        (["hi"], ["random"], lambda completion: None, "a score must be a finite number"),
    ]:
        with pytest.raises(ValueError, match=message):
            jetjax.compare_samplers(sdar, prompts, entries, score, config())


def test_a_comparison_has_a_column_for_each_metric_and_tells_cache_modes_apart():
    def score(completion):
        return {"second": completion.prompt_index == 1, "length": len(completion.token_ids)}

    entries = {cache: config(cache=cache, block_length=4) for cache in ("none", "dual")}
    result = jetjax.compare_samplers(golden_model("llada"), [ids(4), ids(8)], entries, score)
    assert str(result).split()[:5] == ["sampler", "setting", "second", "±", "length"]
    assert [row.metrics for row in result.rows] == [{"second": 0.5, "length": 12}] * 2
    # 12 steps over a canvas of 18 on average, or 3 over the canvas and 9 over a block.
    assert [row.forward_tokens for row in result.rows] == [12 * 18, 3 * 18 + 9 * 4]
    assert all(row.seconds > 0 for row in result.rows)


def test_watching_marks_an_edit():
    blocks = [[1, None, 3], [2, None, None]]
    updates = [
        jetjax.Update(prompt_index=0, sample_index=0, text="", token_ids=[], block=b)
        for b in blocks
    ]
    *_, (_, frame) = _frames(updates, [], None, "_")
    marked = [
        frame.plain[span.start : span.end] for span in frame.spans if "underline" in span.style
    ]
    assert marked == [" 2", "_"]
