"""`Completion.message`: from the engine, and back into a chat."""

import dataclasses
import functools
import json

import pytest

import jetjax
from jetjax import Grammar
from tests.helpers import GOLDEN, small_engine
from tests.scripted import script

# Each has the rules of its family's released template that bear on reasoning and on calls.
QWEN_TEMPLATE = """
{{- '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' if tools }}
{%- for m in messages %}
    {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content and not later }}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {%- set given = call.function.arguments %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- (given if given is string else given | tojson) + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""
GEMMA_TEMPLATE = """
{{- bos_token }}{{ '<|turn>system\n' + tools | tojson + '<turn|>\n' if tools }}
{%- for m in messages %}
    {%- if m.role == 'tool' %}{{ '<|tool_response>' + m.content }}
    {%- else %}
        {{- '<|turn>' + m.role.replace('assistant', 'model') + '\n' }}
        {{- '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' if m.reasoning_content }}
        {%- for call in m.tool_calls or [] %}
            {{- '<|tool_call>call:' + call.function.name + '{' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- key + ':<|"|>' + value + '<|"|>' }}
            {%- endfor %}
            {{- '}<tool_call|>' }}
        {%- else %}{{ m.content.split('<channel|>')[-1] + '<turn|>\n' }}
        {%- endfor %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|channel>thought\n' if messages[-1].role == 'tool' else '<|turn>model\n' }}
{%- endif %}"""
TEMPLATES = {"sdar": QWEN_TEMPLATE, "diffusion_gemma": GEMMA_TEMPLATE}
# A turn that calls a tool, and the turn after its result.
TURNS = {
    "sdar": (
        '<think>\nLook it up.\n</think>\n\n<tool_call>\n{"name": "sky", "arguments": '
        '{"city": "Tromsø"}}\n</tool_call>',
        "<think>\nGot it.\n</think>\n\nIt rains.",
    ),
    "diffusion_gemma": (
        '<|channel>thought\nLook it up.\n<channel|><|tool_call>call:sky{city:<|"|>Tromsø<|"|>}'
        "<tool_call|>",
        "Got it.\n<channel|>It rains.",
    ),
}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]
USER = {"role": "user", "content": "Weather?"}


@functools.cache
def model(family):
    params = jetjax.load(GOLDEN / family, dtype="float32")
    params.tokenizer.chat_template = TEMPLATES[family]
    if family == "diffusion_gemma":
        params.tokenizer.add_tokens(["<|tool_call>", "<tool_call|>", '<|"|>'], special_tokens=True)
    else:
        params.tokenizer.add_tokens(["<think>", "</think>"])
    config = dataclasses.replace(params.config, vocab_size=544)
    return jetjax.init(config, dtype="float32", tokenizer=params.tokenizer)


def complete(family, prompt, text, **settings):
    """The completion of a model that writes `text`. Its stream must add up to it."""
    params = model(family)
    *updates, last = small_engine(params).stream([prompt], script(params, text, **settings))
    assert "".join(update.text for update in [*updates, last]) == last.completion.text
    return last.completion


def parts(completion):
    return completion.message.get("reasoning_content", ""), completion.message["content"]


@pytest.mark.parametrize("family", TURNS)
def test_reasoning_and_a_call_make_the_round_trip(family):
    (calling, answering), tools = TURNS[family], {"chat_template_kwargs": {"tools": TOOLS}}
    first = complete(family, [USER], calling, **tools)
    [call] = first.message["tool_calls"]
    function = {"name": "sky", "arguments": '{"city": "Tromsø"}'}
    assert first.text == calling
    assert first.message == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Look it up.",
        "tool_calls": [{"id": call["id"], "type": "function", "function": function}],
    }

    result = {"role": "tool", "tool_call_id": call["id"], "content": "rain"}
    second = complete(family, [USER, first.message, result], answering, **tools)
    assert parts(second) == ("Got it.", "It rains.")
    # transformers takes the arguments as a dict.
    native = call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    chat, tokenizer = (
        [USER, first.message | {"tool_calls": [native]}, result],
        model(family).tokenizer,
    )
    text = tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
    assert second.prompt_token_ids == tokenizer.encode(text, add_special_tokens=False)
    assert calling in text

    again = complete(family, [USER, first.message, result], calling, **tools)
    assert again.message["tool_calls"][0]["id"] != call["id"]


def test_a_call_of_a_tool_that_was_not_offered_stays_text():
    message = complete("sdar", [USER], TURNS["sdar"][0]).message
    assert "tool_calls" not in message
    assert message["content"].startswith("<tool_call>")


def test_gemmas_text_goes_back_into_a_chat_without_its_reasoning():
    text = complete("diffusion_gemma", [USER], "<|channel>thought\nAdd.<channel|><bos>4").text
    assert text == "<|channel>thought\nAdd.<channel|>4"
    chats = ([USER, {"role": "assistant", "content": each}, USER] for each in (text, "4"))
    with_reasoning, without = map(model("diffusion_gemma").tokenizer.chat_ids, chats)
    assert with_reasoning == without


def continuing(message, field=True, question="Weather?"):
    chat = [{"role": "user", "content": question}, {"role": "assistant", **message}]
    return chat, {"chat_template_kwargs": {"continue_final_message": field}}


WITHIN, AFTER = (" two.", "Four."), ("", " two.</think>Four.")


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        (*continuing({"content": "<think>\nTwo and"}), WITHIN),
        (*continuing({"content": "<think>a</think>One and"}), AFTER),
        (*continuing({"content": "The <think> tag and"}), AFTER),
        (*continuing({"content": "One and"}, question="\n<think>"), AFTER),
        (*continuing({"reasoning_content": "Two and"}, "reasoning_content"), WITHIN),
        ("<|im_start|>assistant\n<think>\nTwo and", {}, WITHIN),
        ("<|im_start|>assistant\n<think>" + "\nTwo and" * 20, {}, WITHIN),
        ("user\n<think>\nTwo<|im_end|>and", {}, AFTER),
        ("The <think> tag and", {}, AFTER),
        ("Q<think>\n", {}, ("two.", "Four.")),
    ],
)
def test_the_prompt_says_whether_reasoning_is_under_way(prompt, settings, expected):
    forms = [prompt, model("sdar").tokenizer.prompt_ids(prompt)] if not settings else [prompt]
    for form in forms:
        assert parts(complete("sdar", form, " two.</think>Four.", **settings)) == expected


@pytest.mark.parametrize(
    ("family", "text", "stop", "expected"),
    [
        ("sdar", "<think>\na\nb</think>\nc\nd", "\n", ("a\nb", "c")),
        ("sdar", "<think>a</think>b", "</think>", ("a", "")),
        ("sdar", "<thi", "th", ("", "<")),
        ("diffusion_gemma", "<|channel>thought\na<channel|>b\nc", "\n", ("a", "b")),
        ("diffusion_gemma", "<|channel>thought\na<channel|>b", "<channel|>", ("a", "")),
    ],
)
def test_a_chats_stop_strings_skip_the_reasoning_unless_they_name_a_marker(
    family, text, stop, expected
):
    assert parts(complete(family, [USER], text, stop=stop)) == expected


def test_the_stop_strings_of_plain_text_apply_everywhere():
    assert complete("sdar", "Q", "<think>a\nb</think>c", stop="\n").text == "<think>a"


@pytest.mark.parametrize(
    ("language", "expected"), [("yes", ("", "yes")), ("hm</think>yes", ("hm", "yes"))]
)
def test_under_a_grammar_only_its_own_marker_makes_reasoning(language, expected):
    completion = complete("sdar", "Q<think>", "", grammar=Grammar.regex(language), sampler=None)
    assert parts(completion) == expected
