"""Files of prompts as people save them, and what is said of a bad one."""

import io
import json
import tracemalloc
from contextlib import closing

import pytest

import jetjax
from jetjax.cli import main
from jetjax.jobs import formats
from jetjax.jobs.prompts import PromptFile

TEXTS = ["[INST] first", "  héllo, 世界 🎈\u2028\x0c", "{a, b}", "12"]
RECORDS = [{"prompt": text} for text in TEXTS]
CLEAN = {
    "text": "".join(f"{text}\n" for text in TEXTS),
    "lines": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "strings": json.dumps(TEXTS) + "\n",
    "array": json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n\t\n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


def read(data, name="prompts", kind=None):
    items = formats.read_items(io.BufferedReader(io.BytesIO(data)), name, kind)
    with closing(PromptFile(name, items, jetjax.GenerationConfig())) as prompts:
        return list(prompts), prompts.digest


@pytest.mark.parametrize("chunk", [3, formats._CHUNK])
@pytest.mark.parametrize("saved", SAVED)
def test_every_form_gives_the_same_prompts(monkeypatch, saved, chunk):
    monkeypatch.setattr(formats, "_CHUNK", chunk)
    for text in CLEAN.values():
        entries, digest = read(SAVED[saved](text))
        assert [(entry.index, entry.fields) for entry in entries] == list(enumerate(RECORDS))
        assert digest == read(CLEAN["lines"].encode())[1]


def test_the_format_can_be_given():
    assert read(b'{"a": 1} is JSON?\n', kind="text")[0][0].prompt == '{"a": 1} is JSON?'
    assert read(b"a, b\n", "table.csv", "text")[0][0].prompt == "a, b"
    assert read(b'"hi"\n', kind="json")[0][0].prompt == "hi"


def test_files_that_were_joined_and_tables_with_gaps():
    row = '{"prompt": "a", "messages": NaN, "max_tokens": 8.0, "seed": null, "top_p": NaN}\n'
    entries, _ = read(row.encode("utf-8-sig") * 2)
    assert [(entry.line, entry.settings) for entry in entries] == [
        (line, {"max_tokens": 8}) for line in (1, 2)
    ]
    assert entries[0].fields["top_p"] is None


def test_an_array_of_conversations_or_of_token_ids_needs_no_suffix():
    for prompts in ([[{"role": "user", "content": "a"}]] * 2, [[1, 2], [3]]):
        assert [entry.prompt for entry in read(json.dumps(prompts).encode())[0]] == prompts
    assert read(b"[[Paris]] is a link")[0][0].prompt == "[[Paris]] is a link"


@pytest.mark.parametrize("first", ['"quoted"', "// prompts", "id,prompt", "question\tid", "prompt"])
def test_text_that_looks_like_data_is_pointed_out(caplog, first):
    data = f"{first}\nmore\n".encode()
    read(b"Write a prompt, then stop\n" + data)
    read(data, kind="text")
    assert not caplog.records
    assert read(data)[0][0].prompt == first
    assert f"read as plain text, so its first prompt is {first!r}" in caplog.text


def test_keys_of_other_engines_and_a_finished_conversation_are_pointed_out_once(caplog):
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    read(json.dumps([{"messages": messages, "system": "S", "response_format": {}}] * 2).encode())
    assert [record.getMessage().split()[-1] for record in caplog.records] == [
        "'messages'",
        "'grammar'",
        "anew",
    ]


def test_a_misspelt_setting_is_pointed_out_once(caplog):
    read(b'{"prompt": "a", "max_new_tokens": 3, "topk": 1, "answer": 1, "id": 2, "step": 3}\n' * 2)
    assert [record.getMessage().split()[-1] for record in caplog.records] == [
        "'max_tokens'",
        "'top_k'",
    ]


GOOD = b'{"prompt": "fine"}\n\n'


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", GOOD + b'{"prompt": "cut\n' + GOOD, "line 3: this is not one whole JSON"),
        ("a.jsonl", GOOD + b"{'prompt': 'python'}", "line 3: this is not one whole JSON"),
        ("a.jsonl", GOOD + b"[" * 100_000, "line 3: this is not one whole JSON"),
        ("a.jsonl", GOOD + b'{"question": "x"}', 'line 3: it needs a "prompt" or "messages"'),
        ("a.jsonl", GOOD + b'{"prompt": "x", "messages": []}', "line 3: it has both"),
        ("a.jsonl", GOOD + b'{"prompt": ""}', "line 3: prompt is empty"),
        ("a.jsonl", GOOD + b'{"prompt": 7}', "line 3: prompt must be a string"),
        ("a.jsonl", GOOD + b'{"prompt": ["a", "b"]}', "line 3: each of prompt must be a whole"),
        ("a.jsonl", GOOD + b'{"prompt": "\\ud83d"}', "line 3: prompt holds half of a character"),
        ("a.jsonl", GOOD + b'{"messages": "hi"}', "line 3: messages must be a list"),
        ("a.jsonl", GOOD + b'{"messages": [{"from": "x"}]}', "line 3: messages: a message needs"),
        ("a.jsonl", GOOD + b'{"prompt": "x", "top_p": 2}', "line 3: top_p must be"),
        ("a.jsonl", GOOD + b'{"prompt": "x", "grammar": {"type": "x"}}', "line 3: "),
        ("a.jsonl", GOOD + b'{"prompt": "x", "grammar": {"regex": 1}}', "line 3: "),
        ("a.jsonl", GOOD + b'[{"role": "user", "content": [{"image": 1}]}]', "reads only text"),
        ("a.jsonl", GOOD + b"7", "line 3: expected an object or a string"),
        ("a.jsonl", b'["a"]\n["b"]\n', "line 2: there is more after the end of the array"),
        ("a.json", b'[\n"a",\n{"prompt": "b",\n oops}]', "line 4: this is not valid JSON"),
        ("a.json", b'[\n"a"\n"b"]', "line 3: the array needs a comma"),
        ("a.json", b'[\n"a",\n"b"', "line 3: the array needs a comma or its closing bracket"),
        ("a.json", b'[\n"a",\n', "line 3: this is not valid JSON"),
        ("a.json", b'[\n"a",\n{"n": 1}]', 'line 3: it needs a "prompt"'),
        ("a.txt", GOOD + b"and text", "pass --input-format text"),
        ("a.txt", "one\ntwo\ncafé\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.txt", "one\ntwo\n".encode("utf-16")[:-1], "is damaged"),
        ("a.txt", b"PK\x03\x04\x00\x00", "line 1: this is not UTF-8"),
        ("a.csv", b"prompt,id\nhi,1\n", "is a .csv file"),
        ("a.txt", b"\n \n", "holds no prompts"),
        ("a.json", b"[]", "holds no prompts"),
    ],
)
def test_a_bad_line_is_named_before_the_model_loads(tmp_path, capsys, name, data, cause):
    (source := tmp_path / name).write_bytes(data)
    files = ["--input", str(source), "--output", str(tmp_path / "out.jsonl")]
    assert main(["generate", "--model", "/no/such/model", *files]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"jetjax: {source} ")
    assert cause in line
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("form", ["array", "lines"])
def test_a_file_is_never_held_whole(tmp_path, form):
    records = [{"prompt": f"{number} {'word ' * 200}"} for number in range(10_000)]
    text = json.dumps(records) if form == "array" else "\n".join(map(json.dumps, records))
    (path := tmp_path / "ten megabytes").write_text(text)
    tracemalloc.start()
    with path.open("rb") as file:
        items = formats.read_items(file, path.name, None)
        with closing(PromptFile(path.name, items, jetjax.GenerationConfig())) as prompts:
            count = sum(1 for _ in prompts)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10_000
    assert peak < 1_000_000
