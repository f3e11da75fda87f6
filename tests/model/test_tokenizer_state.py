"""What a user may do to `params.tokenizer`, and the forms of a tokenizer's files."""

import copy
import dataclasses
import json
import pickle
import shutil
import threading

import jax
import numpy as np
import pytest

import jetjax
from jetjax.model.tokenizer import load_tokenizer, save_tokenizer
from tests.helpers import (
    END_OF_TURN,
    GOLDEN,
    MASK,
    config,
    ids,
    logits_with,
    small_engine,
    with_fixed_logits,
)

TEXT = "the river bends east<|im_end|> past the mill"
CHAT = [{"role": "user", "content": TEXT}]
EDITS = {
    "template": lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages[0].content }}"),
    "wrapped": lambda tokenizer: setattr(tokenizer.wrapped, "chat_template", "{{ messages }}"),
    "eos": lambda tokenizer: setattr(tokenizer, "eos_token", "<|im_end|>"),
    "token": lambda tokenizer: tokenizer.add_tokens(["bends east"]),
    "special": lambda tokenizer: tokenizer.add_special_tokens({"pad_token": "<pad>"}),
}


@pytest.fixture
def tokenizer():
    return load_tokenizer(GOLDEN / "sdar")


@pytest.mark.parametrize(
    "options",
    [
        {"truncation": True, "max_length": 2},
        {"padding": "max_length", "max_length": 99},
        {"split_special_tokens": True},
    ],
)
def test_the_options_of_a_users_call_reach_nothing_of_ours(sdar, tokenizer, options, tmp_path):
    tokenizer([TEXT], **options)
    assert tokenizer.prompt_ids(TEXT) == sdar.tokenizer.encode(TEXT)
    assert tokenizer.chat_ids(CHAT) == sdar.tokenizer.chat_ids(CHAT)
    assert tokenizer == sdar.tokenizer
    save_tokenizer(tokenizer, tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_bytes())
    assert saved["truncation"] is saved["padding"] is None


def test_another_thread_may_use_the_tokenizer(tokenizer):
    expected, lengths, done = tokenizer.prompt_ids(TEXT), set(), threading.Event()

    def data_loader():
        while not done.is_set():
            lengths.add(len(tokenizer([TEXT], truncation=True, max_length=2)["input_ids"][0]))

    thread = threading.Thread(target=data_loader)
    thread.start()
    try:
        assert all(tokenizer.prompt_ids(TEXT) == expected for _ in range(2000))
    finally:
        done.set()
        thread.join()
    assert lengths == {2}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_outlives_jit_saving_and_copying(sdar, tokenizer, edit, tmp_path):
    step = jax.jit(lambda params: params)
    reference = dataclasses.replace(sdar, weights={})
    step(reference)
    assert tokenizer == reference.tokenizer
    EDITS[edit](tokenizer)
    assert tokenizer != reference.tokenizer
    assert step(dataclasses.replace(reference, tokenizer=tokenizer)).tokenizer == tokenizer
    assert tokenizer.prompt_ids(TEXT + "<pad>") == tokenizer.encode(TEXT + "<pad>")
    save_tokenizer(tokenizer, tmp_path)
    copies = (
        load_tokenizer(tmp_path),
        copy.deepcopy(tokenizer),
        pickle.loads(pickle.dumps(tokenizer)),
    )
    assert {tokenizer, *copies} == {tokenizer}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN / "sdar", tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "DreamTokenizer", "saved by transformers 5"])
def test_files_that_transformers_4_and_5_read_differently(tokenizer, folder, kind):
    settings = folder / "tokenizer_config.json"
    if kind.endswith("Tokenizer"):
        added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
        (folder / "tokenizer.json").unlink()
        tokenizer.backend_tokenizer.model.save(str(folder))
        edit_json(
            settings, tokenizer_class=kind, added_tokens_decoder={t.pop("id"): t for t in added}
        )
    else:
        edit_json(
            settings, tokenizer_class="TokenizersBackend", extra_special_tokens=["<|im_end|>"]
        )
    loaded = load_tokenizer(folder)
    assert loaded.chat_ids(CHAT) == tokenizer.chat_ids(CHAT)
    assert loaded.special_ids == tokenizer.special_ids
    save_tokenizer(loaded, folder.parent / "saved")
    assert load_tokenizer(folder.parent / "saved") == loaded


def test_ids_after_a_gap_are_drawn_and_those_in_it_are_not(folder):
    content = json.loads((folder / "tokenizer.json").read_bytes())
    model = content["model"]
    gap = sorted(
        model["vocab"].pop("".join(pair).replace(" ", "")) for pair in model["merges"][-8:]
    )
    del model["merges"][-8:]
    model["vocab"] |= {token["content"]: token["id"] for token in content["added_tokens"]}
    edit_json(folder / "tokenizer.json", model=model)
    params = jetjax.load(folder)
    assert np.flatnonzero(~params.config.drawable_ids()).tolist() == [*gap, *range(MASK, 520)]

    logits = logits_with({gap[0]: 9, END_OF_TURN: 0})
    [completion] = small_engine(with_fixed_logits(params, logits)).generate([ids(4)], config())
    assert set(completion.token_ids) == {END_OF_TURN}
    assert params.tokenizer.chat_ids(CHAT).count(END_OF_TURN) == 1
    jetjax.save(params, folder.parent / "saved")
    assert jetjax.load(folder.parent / "saved").config == params.config
    format_1 = {"format_version": 1, "sha256": None, "tokenizer_length": len(params.tokenizer)}
    edit_json(folder.parent / "saved" / "jetjax.json", **format_1)
    assert jetjax.load(folder.parent / "saved").config == params.config
