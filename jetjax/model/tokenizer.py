"""A checkpoint's tokenizer, and the special tokens that only it may know."""

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jetjax.model.files import read_json, write_json

BROKEN = "\ufffd"  # What the first bytes of an unfinished character decode to.
_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_MASK_TOKENS = ("<|MASK|>", "<MASK>")
# Some checkpoints list only one of their end-of-text and end-of-turn tokens as a stop.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>")
# Classes that come as a checkpoint's own code, and those of transformers that split text alike.
_STAND_INS = {"DreamTokenizer": "Qwen2Tokenizer"}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Tokenizer:
    """A transformers tokenizer, with all of its attributes, that compares by content.

    It is a static part of `Params`, so two loads of one model must give equal tokenizers.
    """

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        self._backend = wrapped.backend_tokenizer
        # A tokenizer.json saved during training can carry these along.
        self._backend.no_truncation()
        self._backend.no_padding()
        content = (self._backend.to_str(), wrapped.chat_template, wrapped.special_tokens_map)
        self._digest = hashlib.sha256(repr(content).encode()).digest()
        added = self._backend.get_added_tokens_decoder().items()
        self.special_ids: dict[str, int] = {t.content: index for index, t in added if t.special}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):  # Copying asks before `wrapped` is set.
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("wrapped", "special_ids", "_backend", "_digest"):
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
        ids = self.wrapped.encode(text, add_special_tokens=False, verbose=False)
        start = self.wrapped.bos_token_id
        if ids and ids[0] != start and self.wrapped.encode("", verbose=False)[:1] == [start]:
            return [start, *ids]
        return ids

    def chat_ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        text = self.wrapped.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False
        )
        return self.wrapped.encode(text, add_special_tokens=False, verbose=False)

    def text(self, ids: Sequence[int]) -> str:
        """Without special tokens, and without transformers' tidying of spaces."""
        return self._backend.decode(ids, skip_special_tokens=True)

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """What each token reads as. A character that is split over tokens goes to its last."""
        for token in set(ids).difference(self._texts):
            self._texts[token] = self._in_mid_text([token])
        texts, first = [self._texts[token] for token in ids], 0
        for index in range(len(ids)) if BROKEN in "".join(texts) else ():
            if first < index:
                texts[index] = self._in_mid_text(ids[first : index + 1])
            # The limit ends a run of bytes that are not text at all.
            if texts[index].endswith(BROKEN) and index + 1 < min(len(ids), first + 8):
                texts[index] = ""
            else:
                first = index + 1
        return texts

    @functools.cached_property
    def _texts(self) -> dict[int, str]:
        return {}

    def _in_mid_text(self, ids: Sequence[int]) -> str:
        """SentencePiece drops a token's leading space at the start of a text."""
        before = self._backend.encode(".", add_special_tokens=False).ids
        decode = functools.partial(self._backend.decode, skip_special_tokens=False)
        return decode([*before, *ids])[len(decode(before)) :]

    def is_raw_byte(self, token: int) -> bool:
        """Runs of SentencePiece's byte tokens decode as a whole: one bad byte spoils the rest."""
        return bool(_BYTE_TOKEN.fullmatch(self._backend.id_to_token(token) or ""))

    def find_mask_id(self) -> int | None:
        found = (self.wrapped.mask_token_id, *map(self._backend.token_to_id, _MASK_TOKENS))
        return next((token for token in found if token is not None), None)

    def find_stop_ids(self) -> list[int]:
        found = (self.wrapped.eos_token_id, *map(self.special_ids.get, _END_TOKENS))
        return [token for token in found if token is not None]


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None for a folder without one: such a model still takes and returns token ids."""
    if not any((folder / name).exists() for name in _FILES):
        return None
    try:
        with _without_warnings():
            import transformers

            options: dict[str, Any] = {"trust_remote_code": False}
            if (folder / "tokenizer.json").exists():
                # The file as it stands. The class that it names may split text by other rules.
                loader = transformers.PreTrainedTokenizerFast
            elif (name := _named_class(folder)) in _STAND_INS:
                loader = getattr(transformers, _STAND_INS[name])
            else:
                # A blank config keeps transformers from judging a model type that it does not know.
                loader = transformers.AutoTokenizer
                options["config"] = transformers.PreTrainedConfig()
            wrapped = loader.from_pretrained(folder, **options)
        return Tokenizer(wrapped)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise ValueError(f"cannot read the tokenizer in {folder}: {error}") from error


def _named_class(folder: Path) -> str:
    path = folder / "tokenizer_config.json"
    return str(read_json(path).get("tokenizer_class")) if path.exists() else ""


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """In a form that transformers 4, which most SDAR tools still use, reads too."""
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    settings = read_json(path) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings.pop("auto_map", None)  # tokenizer.json now holds all of its rules.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(path, settings)


def wrap_backend(backend: Any, **settings: Any) -> Tokenizer:
    """From a tokenizer of the tokenizers library, with transformers' settings for it."""
    with _without_warnings():
        from transformers import PreTrainedTokenizerFast

    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **settings))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Importing transformers warns that torch is missing, which jetjax does not need."""

    def errors_only(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("transformers")
    logger.addFilter(errors_only)
    try:
        yield
    finally:
        logger.removeFilter(errors_only)
