"""The forms that a prompt may take, and its token ids."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from jetjax.model.params import Params, check_token_ids

type Prompt = str | Sequence[int] | Int[ArrayLike, "length"] | Sequence[Mapping[str, Any]]
type Prompts = Prompt | Iterable[Prompt]


def list_prompts(prompts: Any) -> list[Any]:
    """A bare string, list of ids or conversation is one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    if hasattr(prompts, "shape"):
        prompts = np.asarray(prompts).tolist()
    if isinstance(prompts, Mapping | bytes | bytearray | set) or not isinstance(prompts, Iterable):
        raise ValueError(f"prompts must be a prompt or a list of them, not {prompts!r:.80}")
    listed = list(prompts)
    bare = all(isinstance(item, int | np.integer | Mapping) for item in listed)
    return [listed] if listed and bare else listed


def prompt_token_ids(params: Params, prompt: Any, name: str) -> list[int]:
    """The checked ids of a string, a chat or token ids. Errors call the prompt `name`."""
    if isinstance(prompt, str | list | tuple) and not prompt:
        raise ValueError(f"{name} is empty")
    is_chat = isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping)
    if is_chat or isinstance(prompt, str):
        prompt = _tokenise(params, prompt, name)
    try:
        ids = np.asarray(None if isinstance(prompt, bytearray) else prompt)
    except ValueError:  # Ragged.
        ids = np.asarray(None)
    if not ids.size:
        raise ValueError(f"{name} is empty")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be a string, token ids or a list of chat messages, not {prompt!r:.80}"
        )
    check_token_ids(name, ids, params.config)
    return ids.tolist()


def _tokenise(params: Params, prompt: Any, name: str) -> list[int]:
    if (tokenizer := params.tokenizer) is None:
        raise ValueError(f"{name} is text, and this model has no tokenizer: pass token ids")
    if not isinstance(prompt, str) and tokenizer.chat_template is None:
        raise ValueError(f"{name} is a chat, and this model has no chat template")
    try:
        return (
            tokenizer.prompt_ids(prompt) if isinstance(prompt, str) else tokenizer.chat_ids(prompt)
        )
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        if re.search("[\ud800-\udfff]", json.dumps(prompt, ensure_ascii=False, default=str)):
            cause = "it holds bytes that are not UTF-8 text"
            raise ValueError(f"{name} cannot be tokenised: {cause}") from error
        raise ValueError(f"{name}: {error}") from error
