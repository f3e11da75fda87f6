"""From what users pass to `score` to checked token ids."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jetjax.model.params import Params
from jetjax.text.prompts import Prompts, list_prompts, prompt_token_ids


class Pair(NamedTuple):
    prompt: Int[np.ndarray, "prompt"]
    continuation: Int[np.ndarray, "continuation"]


def check_pairs(params: Params, prompts: Prompts, continuations: Any) -> list[Pair]:
    listed = list_prompts(prompts)
    try:
        endings = list_prompts(continuations)
    except ValueError:
        message = f"continuations must be text, token ids or a list of those, not {continuations!r}"
        raise ValueError(message[:160]) from None
    if len(listed) != len(endings):
        raise ValueError(
            f"got {len(endings)} continuations for {len(listed)} prompts: pass one for each, and "
            "repeat a prompt that has several"
        )
    pairs = []
    for index, (prompt, ending) in enumerate(zip(listed, endings, strict=True)):
        ids, name = prompt_token_ids(params, prompt, f"prompt {index}"), f"continuation {index}"
        if isinstance(ending, list | tuple) and any(isinstance(item, dict) for item in ending):
            raise ValueError(f"{name} must be text or token ids, not chat messages")
        own = prompt_token_ids(params, ending, name)  # It refuses what cannot be tokenised.
        if isinstance(ending, str) and params.tokenizer is not None:
            own = params.tokenizer.continuation_ids(ending)
        pairs.append(check_pair(params, ids, own, name))
    return pairs


def check_pair(params: Params, prompt: list[int], continuation: list[int], name: str) -> Pair:
    config = params.config
    if not continuation:
        raise ValueError(f"{name} is empty")
    if not config.causal and config.mask_token_id in continuation:
        raise ValueError(f"{name} holds the mask token, which the model can never write")
    # A causal model never reads the last token.
    if len(prompt) + len(continuation) - config.causal > config.max_position_embeddings:
        raise ValueError(
            f"{name} is too long: it has {len(continuation)} tokens and its prompt {len(prompt)}, "
            f"and the model's context is {config.max_position_embeddings}"
        )
    return Pair(np.array(prompt, np.int32), np.array(continuation, np.int32))
