"""`Codec`: text to token ids and back, by a private copy of a tokenizer's rules."""

import codecs
import contextlib
import contextvars
import functools
import hashlib
import json
import math
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence

import tokenizers

_BROKEN = "\ufffd"  # What the first bytes of an unfinished character decode to.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's byte fallback.

# `escape` swaps a character for this number and the character's own. Digits pass unchanged through
# a chat template's filters, and nobody can write a secret random number.
_MARK = str(10**30 + secrets.randbelow(10**30))
_ESCAPED = re.compile(rf"{_MARK}([0-9]{{7}})")

_LONG_TEXT = 4096  # Characters. Encoding a longer text lets other threads run meanwhile.
_CHUNK = 1 << 15  # Characters that are counted at a time.
_TOKENS_PER_CUT = 64  # More than a cut between two chunks can add to a text's count.
_most_tokens = contextvars.ContextVar("most_tokens", default=math.inf)


class TooManyTokensError(ValueError):
    """A text has more tokens than `token_limit` allows."""


@contextlib.contextmanager
def token_limit(count: float) -> Iterator[None]:
    """Makes encoding raise early on a text that is sure to have more than `count` tokens.

    Encoding takes about 300 bytes of memory for each character, so such a text is never encoded
    whole. A text that is only slightly too long passes, and is left to the caller's exact check.
    """
    previous = _most_tokens.set(count)
    try:
        yield
    finally:
        _most_tokens.reset(previous)


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's alphabet: a printable byte stands for itself, and the others follow from 256 on."""
    moved = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    printable = {chr(byte): byte for byte in range(256) if byte not in moved}
    return printable | {chr(256 + place): byte for place, byte in enumerate(moved)}


_ALPHABET = _byte_level_alphabet()


class Codec:
    """Encodes and decodes text. It never changes, so threads can share it, and compares by value.

    `source` is a serialised tokenizer of the tokenizers library. `named` are the tokens that have
    a role in the model, such as its mask, whether or not the tokenizer marks them as special.
    """

    def __init__(self, source: str, named: Collection[str]) -> None:
        self.backend = backend = tokenizers.Tokenizer.from_str(source)
        backend.no_truncation()
        backend.no_padding()
        self.added = backend.get_added_tokens_decoder()
        self.special_ids: dict[str, int] = {
            token.content: index
            for index, token in self.added.items()
            if token.special or token.content in named
        }
        self.special_names = {index: name for name, index in self.special_ids.items()}
        decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
        self.byte_level = '"ByteLevel"' in decoder
        self.sentencepiece = "\u2581" in decoder
        self._pieces: dict[int, bytes] = {}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Codec) and self._digest == other._digest)

    def __hash__(self) -> int:
        return self.backend.get_vocab_size(with_added_tokens=False)

    @functools.cached_property
    def _digest(self) -> bytes:
        content = (self.backend.to_str(), sorted(self.special_ids))
        return hashlib.sha256(repr(content).encode()).digest()

    def encode(self, text: str) -> list[int]:
        """Reads special tokens' strings as those tokens, and adds none."""
        self._require_within_limit(text)
        return _encode(self.backend, text)

    def escape(self, text: str) -> str:
        """Marks special tokens' strings, so that `encode_escaped` reads them as plain text."""
        text = self._special_start.sub(lambda match: escape_first(match[0]), text)
        # The start of a special token at the end could be completed by the text that follows.
        end = len(text.rstrip())
        for start in range(max(end - self._longest_special, 0), end):
            if text[start:end] in self._special_prefixes:
                return text[:start] + escape_first(text[start:])
        return text

    def encode_escaped(self, text: str) -> list[int]:
        """As `encode`, but only strings that `escape` has not marked become special tokens."""
        ids = self.encode(unescape(text))
        written = [self.special_ids[name] for name in self._special.findall(text)]
        if [token for token in ids if token in self.special_names] == written:
            return ids
        text = self._special.sub(lambda match: _secret_name(match[0]), text)
        return _encode(self._renamed, unescape(text))

    def can_spell(self, escaped: str) -> bool:
        """Whether encoding keeps all of the text, with nothing dropped or left unknown."""
        if self.byte_level:
            missing = self._missing_bytes
            return not missing or missing.isdisjoint(unescape(escaped).encode())
        return self._unknown_id is None or self._unknown_id not in self.encode_escaped(escaped)

    def piece(self, token: int) -> bytes:
        """The bytes that a token stands for within a text. A special token gives its name."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._decode_alone(token)
        return piece

    def text(self, ids: Iterable[int], *, special_tokens: bool = False) -> str:
        """The text that the ids add to an earlier text, so a leading space is kept."""
        shown = ids if special_tokens else (t for t in ids if t not in self.special_names)
        return b"".join(map(self.piece, shown)).decode(errors="replace")

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. A character that is split over tokens goes to its last."""
        with contextlib.suppress(UnicodeDecodeError):  # Most outputs split no character.
            return [self.piece(token).decode() for token in ids]
        decoder = utf8_decoder()
        texts = []
        held = ""
        for index, token in enumerate(ids):
            held += decoder.decode(self.piece(token), final=index + 1 == len(ids))
            unfinished = decoder.getstate()[0] and not held.endswith(_BROKEN)
            texts.append("" if unfinished else held)
            held = held if unfinished else ""
        return texts

    def unused_ids(self) -> tuple[int, list[int]]:
        """One past the highest id, and the ids below that which no token has."""
        used = set(self.backend.get_vocab().values())
        end = max(used, default=-1) + 1
        return end, sorted(set(range(end)) - used)

    def _require_within_limit(self, text: str) -> None:
        most = _most_tokens.get()
        count = 0
        if len(text) <= max(most, _CHUNK):
            return
        for start in range(0, len(text), _CHUNK):
            count += len(_encode(self.backend, text[start : start + _CHUNK])) - _TOKENS_PER_CUT
            if count > most:
                raise TooManyTokensError(f"it has more than {most} tokens")

    def _decode_alone(self, token: int) -> bytes:
        if (name := self.backend.id_to_token(token)) is None:
            return b""
        if token in self.special_names:
            return name.encode()
        if self.byte_level:
            plain = token in self.added and self.backend.model.token_to_id(name) is None
            if plain or not all(map(_ALPHABET.__contains__, name)):
                return name.encode()
            return bytes(map(_ALPHABET.__getitem__, name))
        if _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(name[3:5])
        if self.backend.decoder is None:
            return f" {name}".encode()
        # The token is decoded after another, since decoders strip the space that starts a text.
        return self.backend.decoder.decode(["a", name])[1:].encode()

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        """Finds special tokens as the tokenizer does: the leftmost, and of those the longest."""
        names = sorted(self.special_ids, key=len, reverse=True)
        firsts = "|".join({re.escape(name[0]) for name in names})  # Only for speed.
        return re.compile(f"(?={firsts})(?:{'|'.join(map(re.escape, names))})" if names else "(?!)")

    @functools.cached_property
    def _special_start(self) -> re.Pattern[str]:
        return re.compile(f"(?={self._special.pattern}).", re.DOTALL)

    @functools.cached_property
    def _special_prefixes(self) -> frozenset[str]:
        return frozenset(name[:end] for name in self.special_ids for end in range(1, len(name)))

    @functools.cached_property
    def _longest_special(self) -> int:
        return max(map(len, self.special_ids), default=0)

    @functools.cached_property
    def _missing_bytes(self) -> frozenset[int]:
        find = self.backend.token_to_id
        return frozenset(byte for name, byte in _ALPHABET.items() if find(name) is None)

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        model = json.loads(self.backend.model.__getstate__())
        name = model.get("unk_token")
        return model.get("unk_id") if name is None else self.backend.token_to_id(name)

    @functools.cached_property
    def _renamed(self) -> tokenizers.Tokenizer:
        """This tokenizer with secret names for its special tokens, so their real names are text.

        It splits a whole text in one pass. Encoding the parts between special tokens one by one
        would differ, since SentencePiece puts a space before each.
        """
        secret = {name: _secret_name(name) for name in self.special_ids}
        content = json.loads(self.backend.to_str())
        for token in content["added_tokens"]:
            if token["content"] in secret:
                token |= {"content": secret[token["content"]], "normalized": False}
        # The tokenizer's model may also hold special tokens in its own vocabulary.
        model = content["model"]
        if isinstance(vocabulary := model["vocab"], dict):
            model["vocab"] = {secret.get(name, name): index for name, index in vocabulary.items()}
        else:
            model["vocab"] = [[secret.get(name, name), score] for name, score in vocabulary]
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if secret.keys().isdisjoint([*pair, "".join(pair)])
            ]
        if model.get("unk_token") in secret:
            model["unk_token"] = secret[model["unk_token"]]
        return tokenizers.Tokenizer.from_str(json.dumps(content))


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    if len(text) <= _LONG_TEXT:
        return backend.encode(text, add_special_tokens=False).ids
    # Only the batch methods release the interpreter's lock.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def escape_first(text: str) -> str:
    """Disguises the first character of `text` until `unescape`."""
    return f"{_MARK}{ord(text[0]):07}{text[1:]}"


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1])), text)


def utf8_decoder() -> codecs.IncrementalDecoder:
    """Decodes bytes as they arrive, and holds back an unfinished character."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


def _secret_name(name: str) -> str:
    return f"<{name.encode().hex()}:{_MARK}>"
