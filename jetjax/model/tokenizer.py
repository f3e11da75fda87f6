"""A checkpoint's tokenizer, and the special tokens that only it may know."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jetjax.model.checkpoint.files import read_json, write_json
from jetjax.model.config import ModelConfig
from jetjax.text import chat
from jetjax.text.codec import Codec, unescape

_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
MASK_TOKEN = "<|MASK|>"  # The one that `add_mask_token` adds.
_MASK_TOKENS = (MASK_TOKEN, "<MASK>", "<|mask|>", "|<MASK>|")
# Some checkpoints list only one of their end-of-text and end-of-turn tokens as a stop.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|role_end|>"),
    "<|dlm_pad|>",  # DiffuCoder fills the rest of its canvas with it.
    *("<turn|>", "<|tool_response>"),  # DiffusionGemma's turn also ends where a tool must answer.
)
# Classes that come as a checkpoint's own code, and those of transformers that split text alike.
_EQUIVALENT_CLASSES = {"DreamTokenizer": "Qwen2TokenizerFast"}
# In transformers 4, these classes follow `add_bos_token`, or this default, over tokenizer.json.
_ADDS_START = {"Llama": True, "CodeLlama": True, "Gemma": True, "Cohere": True, "GPTNeoX": False}
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class Tokenizer:
    """A transformers tokenizer, with all of its attributes, that compares by its present content.

    It is a static part of `Params`, so two loads of one model must give equal tokenizers.

    transformers keeps the options of a call, such as truncation, in the tokenizer itself. So
    `wrapped` is left to the user, and jetjax encodes and decodes with `codec`, a copy.
    """

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        # A tokenizer.json saved during training can have truncation and padding turned on.
        wrapped.backend_tokenizer.no_truncation()
        wrapped.backend_tokenizer.no_padding()
        self._copied: tuple[Any, Codec] | None = None

    @property
    def codec(self) -> Codec:
        """A copy of the tokenizer's current rules. An edit such as `add_tokens` renews the copy."""
        backend = self.wrapped.backend_tokenizer
        special = self.wrapped.special_tokens_map
        named = (*_MASK_TOKENS, *(str(special.get(f"{r}_token")) for r in ("bos", "eos", "mask")))
        stages = [(stage := getattr(backend, name)) and stage.__getstate__() for name in _STAGES]
        state = (backend.get_added_tokens_decoder(), stages, named)
        if (copied := self._copied) is None or copied[0] != state:
            self._copied = copied = (state, Codec(backend.to_str(), named))
        return copied[1]

    def pinned(self) -> "Tokenizer":
        """This tokenizer with its current `codec`. Looking for edits takes longer than encoding."""
        return _Pinned(self)

    @property
    def special_ids(self) -> dict[str, int]:
        return self.codec.special_ids

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Tokenizer) and self._rules() == other._rules())

    def __hash__(self) -> int:
        """Hashes only what no edit changes, since JAX's caches keep the hash."""
        return self.wrapped.backend_tokenizer.get_vocab_size(with_added_tokens=False)

    def _rules(self) -> tuple[Any, ...]:
        special = self.wrapped.special_tokens_map
        named = {role: token for role, token in special.items() if isinstance(token, str)}
        return self.wrapped.chat_template, named, self.codec

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):  # Copying asks before `wrapped` is set.
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("wrapped", "_copied"):
            super().__setattr__(name, value)
        else:
            setattr(self.wrapped, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped(*args, **kwargs)

    def __len__(self) -> int:
        return len(self.wrapped)

    def __repr__(self) -> str:
        return f"Tokenizer({len(self):,} tokens)"

    def prompt_ids(self, text: str) -> list[int]:
        """Adds the start token that the model was trained with, unless the text has it."""
        ids, start = self.codec.encode(text), self.start_ids()
        return start + ids if ids and ids[:1] != start else ids

    def continuation_ids(self, text: str) -> list[int]:
        """The tokens of text that follows other text: with no start token, and no space added."""
        codec = self.codec
        return _continuation_ids(codec, codec.encode, text)

    def start_ids(self) -> list[int]:
        """The start token, if the model was trained with one."""
        start = [self.wrapped.bos_token_id]
        return start if self.codec.backend.encode("").ids[:1] == start else []

    def chat_ids(
        self, messages: Iterable[Any], tools: Sequence[Any] | None = None, /, **variables: Any
    ) -> list[int]:
        """The prompt for the assistant's next turn. `variables` go to the chat template."""
        codec = self.codec
        return codec.encode_escaped(self._chat_text(codec, messages, tools, variables))

    def turn_ids(self, messages: Sequence[Any], /, **variables: Any) -> tuple[list[int], list[int]]:
        """The prompt for a chat's last message, and all that the template writes after that prompt.

        The prompt is what `chat_ids` gives for the earlier messages.
        """
        codec = self.codec
        prompt = self._chat_text(codec, messages[:-1], None, variables)
        whole = self._chat_text(codec, messages, None, variables | {"add_generation_prompt": False})
        if not whole.startswith(prompt):
            raise ValueError(
                f"the chat template prompts for message {len(messages) - 1} with a text that ends "
                f"in {unescape(prompt)[-40:]!r}, and does not write the message after that text"
            )
        reply = whole.removeprefix(prompt)
        if str(messages[-1].get("reasoning_content", "")).strip() not in unescape(reply):
            raise ValueError(
                f"the chat template leaves out the reasoning of message {len(messages) - 1}"
            )
        prompt_ids, whole_ids = codec.encode_escaped(prompt), codec.encode_escaped(whole)
        if whole_ids[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, whole_ids[len(prompt_ids) :]
        # One token spans the prompt's end and the reply's start, which a model could never write.
        return prompt_ids, _continuation_ids(codec, codec.encode_escaped, reply)

    def _chat_text(
        self,
        codec: Codec,
        messages: Iterable[Any],
        tools: Sequence[Any] | None,
        variables: dict[str, Any],
    ) -> str:
        tools = variables.get("tools", tools)
        variables = chat.escaped(codec, {k: v for k, v in variables.items() if k != "tools"})
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))

        def render(messages: list[dict[str, Any]], tools: list[Any] | None) -> str:
            try:
                return self.wrapped.apply_chat_template(
                    messages, tools=tools, tokenize=False, **variables
                )
            except Exception as error:  # A template may raise anything.
                raise ValueError(f"the chat template fails: {error}") from error

        return chat.chat_text(codec, render, messages, tools)

    def text(self, ids: Iterable[int], *, special_tokens: bool = False) -> str:
        return self.codec.text(ids, special_tokens=special_tokens)

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        return self.codec.token_texts(ids)

    def find_mask_id(self) -> int | None:
        found = (self.wrapped.mask_token_id, *map(self.codec.backend.token_to_id, _MASK_TOKENS))
        return next((token for token in found if token is not None), None)

    def add_mask_token(self) -> int:
        """Adds a mask token unless the tokenizer has one, and returns its id."""
        if (mask := self.find_mask_id()) is not None:
            return mask
        taken = set(self.wrapped.get_vocab().values())
        self.wrapped.add_special_tokens({"mask_token": MASK_TOKEN})
        if (mask := self.wrapped.mask_token_id) in taken:
            raise ValueError(
                f"the tokenizer's ids have gaps, so a new token would share the id {mask} with "
                "another: pass an unused id as mask_token_id"
            )
        return mask

    def find_stop_ids(self) -> list[int]:
        found = (self.wrapped.eos_token_id, *map(self.special_ids.get, _END_TOKENS))
        return [token for token in found if token is not None]


class _Pinned(Tokenizer):
    def __init__(self, tokenizer: Tokenizer) -> None:
        vars(self).update(wrapped=tokenizer.wrapped, _codec=tokenizer.codec)

    @property
    def codec(self) -> Codec:
        return self._codec


def _continuation_ids(codec: Codec, encode: Callable[[str], list[int]], text: str) -> list[int]:
    if codec.sentencepiece:  # It puts a space before a text, so a line break takes that place.
        lead, whole = encode("\n"), encode(f"\n{text}")
        if whole[: len(lead)] == lead:
            return whole[len(lead) :]
    return encode(text)


def with_token_range(config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """The config, with a record of which ids the tokenizer has."""
    end, gaps = tokenizer.codec.unused_ids()
    return dataclasses.replace(config, tokenizer_length=end, tokenizer_gaps=tuple(gaps))


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """Reads a folder's tokenizer. None if it has none: such a model still takes token ids."""
    if not any((folder / name).exists() for name in _FILES):
        return None
    try:
        with _without_warnings():
            import transformers

            options: dict[str, Any] = {"trust_remote_code": False}
            settings = _settings(folder)
            if isinstance(extra := settings.get("extra_special_tokens"), list):
                # As transformers 5 saves them. Both 4 and 5 read them in this form.
                options |= {"extra_special_tokens": {}, "additional_special_tokens": extra}
            if (folder / "tokenizer.json").exists():
                # The file as it stands. The class that it names may split text by other rules.
                loader = transformers.PreTrainedTokenizerFast
            elif (name := str(settings.get("tokenizer_class"))) in _EQUIVALENT_CLASSES:
                loader = getattr(transformers, _EQUIVALENT_CLASSES[name])
            else:
                # A blank config keeps transformers from judging a model type that it does not know.
                loader = transformers.AutoTokenizer
                options["config"] = transformers.PretrainedConfig()
            wrapped = loader.from_pretrained(folder, **options)
        _follow_add_bos_token(wrapped, settings)
        return Tokenizer(wrapped)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise ValueError(f"cannot read the tokenizer in {folder}: {error}") from error


def _follow_add_bos_token(wrapped: Any, settings: dict[str, Any]) -> None:
    kind = str(settings.get("tokenizer_class")).partition("Tokenizer")[0]
    if kind not in _ADDS_START or (start := wrapped.bos_token_id) is None:
        return
    backend, wanted = wrapped.backend_tokenizer, settings.get("add_bos_token", _ADDS_START[kind])
    if wanted != (backend.encode("").ids[:1] == [start]):
        lead = [wrapped.bos_token] * bool(wanted)
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            [*lead, "$A"], [*lead, "$A", *lead, "$B:1"], [(wrapped.bos_token, start)]
        )


def _settings(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Saves a tokenizer in a form that transformers 4 can read, since most SDAR tools use that."""
    tokenizer.save_pretrained(folder)
    # Without the truncation and padding of the user's last call.
    (folder / "tokenizer.json").write_text(tokenizer.codec.backend.to_str(True), encoding="utf-8")
    path = folder / "tokenizer_config.json"
    settings = read_json(path) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings.pop("auto_map", None)  # tokenizer.json now holds all of its rules.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(path, settings)


def wrap_backend(backend: Any, **settings: Any) -> Tokenizer:
    """Wraps a tokenizer of the tokenizers library, with transformers' settings for it."""
    with _without_warnings():
        from transformers import PreTrainedTokenizerFast

    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **settings))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Hides transformers' warnings.

    Importing transformers warns that torch is missing, which jetjax does not need.
    """

    def errors_only(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("transformers")
    logger.addFilter(errors_only)
    try:
        yield
    finally:
        logger.removeFilter(errors_only)
