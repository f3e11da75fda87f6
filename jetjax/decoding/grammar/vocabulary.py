"""A model's tokens as bytes, which is how a grammar sees them."""

import codecs
import functools
from collections.abc import Callable, Iterable

import llguidance

from jetjax.model.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches.
_SPACE = "\u2581"  # SentencePiece's.


class Vocabulary:
    """It has one id more than the model: `end`, which llguidance allows where an output may end.

    Requests differ in their stop ids, so the engine turns that one into theirs.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, mask_id: int | None) -> None:
        self.end = size
        self.words = size // 32 + 1  # In a mask.
        spelling = _Spelling(tokenizer, size, mask_id)
        self.encode = spelling.encode
        self.native = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling))
        hidden = set(tokenizer.special_ids.values())
        self._shown = [
            b"" if token in hidden else piece.removeprefix(_SPECIAL)
            for token, piece in enumerate(spelling.tokens)
        ]

    def data(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self._shown.__getitem__, ids))

    def text(self, ids: Iterable[int]) -> str:
        """Unlike the tokenizer's, it keeps a leading space and drops an unfinished character."""
        return codecs.utf_8_decode(self.data(ids), "replace", False)[0]


class _Spelling:
    """What llguidance asks of a tokenizer.

    Given the tokenizer's file instead, it forces tokens that are not the text that was asked for,
    wherever the tokenizer normalises the text or finds a special token in it.
    """

    eos_token_id = bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, mask_id: int | None) -> None:
        self._backend = backend = tokenizer.backend_tokenizer
        decoder = backend.decoder.__getstate__().decode() if backend.decoder else ""
        self._byte_level = '"ByteLevel"' in decoder
        if not self._byte_level and _SPACE not in decoder:
            raise ValueError("a grammar needs a byte-level or SentencePiece tokenizer")
        spell = _from_byte_level() if self._byte_level else _from_sentencepiece(tokenizer)
        added = backend.get_added_tokens_decoder()
        self.tokens: list[bytes] = []
        for token in range(size):
            if (name := backend.id_to_token(token)) is None or token == mask_id:
                self.tokens.append(_SPECIAL + b"unused %d" % token)
            elif token in added and (added[token].special or name[0] + name[-1] == "<>"):
                self.tokens.append(_SPECIAL + name.encode())
            else:
                self.tokens.append(spell(name))
        self._by_byte = {piece[0]: t for t, piece in enumerate(self.tokens) if len(piece) == 1}
        self._short = functools.lru_cache(maxsize=2**14)(self._encode)  # Keys recur.

    def __call__(self, data: bytes) -> list[int]:
        return self._short(data) if len(data) <= 256 else self._encode(data)

    def encode(self, data: bytes) -> list[int]:
        """Ids that spell `data`, which may end within a character."""
        whole = codecs.utf_8_decode(data, "replace", False)[1]
        return self(data[:whole]) + self._bytewise(data[whole:])

    def _encode(self, data: bytes) -> list[int]:
        """The tokenizer's own ids if they spell `data` exactly, and else the nearest that do."""
        text = data.decode(errors="replace")
        for way in (self._as_a_prompt, self._as_plain_text):
            ids = way(text)
            in_range = max(ids, default=0) < len(self.tokens)
            if in_range and b"".join(self.tokens[token] for token in ids) == data:
                return ids
        return self._bytewise(data)

    def _as_a_prompt(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _as_plain_text(self, text: str) -> list[int]:
        """Without normalising, added tokens or SentencePiece's leading space."""
        words = [text.replace(" ", _SPACE)]
        if self._byte_level and (splitter := self._backend.pre_tokenizer):
            words = [word for word, _ in splitter.pre_tokenize_str(text)]
        return [token.id for word in words for token in self._backend.model.tokenize(word)]

    def _bytewise(self, data: bytes) -> list[int]:
        """A byte without a token is left out, and the matcher then reports a dead end."""
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]


def _from_byte_level() -> Callable[[str], bytes]:
    """GPT-2's alphabet: a printable byte stands for itself, and the others follow from 256 on."""
    moved = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    printable = {chr(byte): byte for byte in range(256) if byte not in moved}
    alphabet = printable | {chr(256 + place): byte for place, byte in enumerate(moved)}

    def spell(name: str) -> bytes:
        try:
            return bytes(map(alphabet.__getitem__, name))
        except KeyError:  # An added token, which the decoder then takes as it is.
            return name.encode()

    return spell


def _from_sentencepiece(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    def spell(name: str) -> bytes:
        if tokenizer.is_raw_byte(tokenizer.backend_tokenizer.token_to_id(name)):
            return bytes.fromhex(name[3:5])
        return name.replace(_SPACE, " ").encode()

    return spell
