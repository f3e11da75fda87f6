"""What dLLM-RL's rollout scripts rely on, with only their imports changed."""

import json
import shutil

import pytest

from jetjax.compat.llm import LLM
from jetjax.compat.sampling_params import SamplingParams
from tests.helpers import END_OF_TURN, EOS, GOLDEN, ids, logits_with, with_fixed_logits

SIZES = {"max_num_seqs": 8, "kvcache_block_size": 16, "max_num_batched_tokens": 128}


@pytest.fixture(scope="module")
def llm(sdar):
    """It writes a, the end of a turn and the end of the text, at random."""
    llm = LLM(GOLDEN / "sdar", dtype="float32", max_model_len=64, **SIZES)
    a = sdar.tokenizer.convert_tokens_to_ids("a")
    llm.reload_parameters(with_fixed_logits(sdar, logits_with({a: 0, END_OF_TURN: 0, EOS: 0})))
    return llm


def rollouts(llm, **settings):
    settings = SamplingParams(max_tokens=40, seed=0, **settings)
    return llm.generate_streaming([ids(5)] * 6, settings, max_active=4, use_tqdm=False)


@pytest.mark.parametrize("stop_words", [None, []])
def test_the_text_runs_through_the_end_of_text_and_has_a_step_for_each_token(llm, stop_words):
    outputs = rollouts(llm, stop_words=stop_words)
    for output in outputs:
        assert output["text"] == llm.tokenizer.decode(output["token_ids"])
        assert output["text"].endswith("<|endoftext|>")
        assert len(llm.tokenizer.encode(output["text"])) == len(output["first_unmask_times"])
    assert any(END_OF_TURN in output["token_ids"] for output in outputs)


def test_the_end_of_a_turn_stops_where_a_script_asks_for_it(llm):
    outputs = rollouts(llm, stop_words=[END_OF_TURN])
    assert {output["text"].lstrip("a") for output in outputs} == {"<|im_end|>", "<|endoftext|>"}


def test_an_output_that_max_model_len_cuts_is_pointed_out(llm):
    with pytest.warns(UserWarning, match="1 of the outputs.*max_model_len.*64 tokens"):
        outputs = llm.generate([ids(56), ids(5)], SamplingParams(max_tokens=12, ignore_eos=True))
    assert [len(output["token_ids"]) for output in outputs] == [8, 12]


def test_without_max_model_len_only_the_models_context_limits_an_output(tmp_path):
    folder = shutil.copytree(GOLDEN / "sdar", tmp_path / "model")
    values = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(values | {"max_position_embeddings": 12_000}))
    llm = LLM(folder, max_num_seqs=1)
    assert llm.engine.max_length == 12_000
    llm.shutdown()
