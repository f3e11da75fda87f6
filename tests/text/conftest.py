"""Small tokenizers of the kinds that real checkpoints have."""

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jetjax.model.tokenizer import wrap_backend

SPECIAL = ["<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Added tokens that are not special. SDAR lists its mask among them.
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|MASK|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = [*"▁abcdefghijklmnopqrstuvwxyz<>|_/"]

# By the rules of SDAR's and Qwen3's template: it skips a role that it does not know, fails on null
# content, drops the reasoning of earlier turns, and gives tools' results as a user's turn.
SDAR_RULES = """
{%- macro turn(role, body) %}
    {{- '<|im_start|>' + role + '\n' + body + '<|im_end|>\n' }}
{%- endmacro %}
{%- macro calls(m) %}{% for call in m.tool_calls or [] %}
    {{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}
{%- endfor %}{% endmacro %}
{%- if tools %}{{ turn('system', tools | tojson) }}{% endif %}
{%- for m in messages %}
    {%- if m.role in ('system', 'user') %}{{ turn(m.role, m.content) }}
    {%- elif m.role == 'tool' %}
        {{- turn('user', '<tool_response>' ~ m.content ~ '</tool_response>') }}
    {%- elif m.role == 'assistant' %}
        {%- set parts = m.content.split('</think>') %}
        {%- set answer = parts[-1].lstrip('\n') if parts[1:] else m.content %}
        {%- set asked = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
        {%- set thought = parts[0].split('<think>')[-1] if parts[1:] else '' %}
        {%- set shown = '' if asked or not thought else '<think>' + thought + '</think>' %}
        {{- turn(m.role, shown + answer + calls(m)) }}
    {%- endif %}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""


def byte_level():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "<|", "|>"]
    merges = [("t", "h"), ("th", "e"), ("<", "|"), ("|", ">")]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(model):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return backend


def sentencepiece_bpe():
    vocabulary = {piece: i for i, piece in enumerate([*SPECIAL, *BYTES, *LETTERS, "▁t"])}
    return sentencepiece(
        models.BPE(vocabulary, [("▁", "t")], unk_token="<unk>", byte_fallback=True)
    )


def sentencepiece_unigram():
    """Its model would pick a special token from plain text, as one of its own pieces."""
    pieces = [(piece, 0.0) for piece in SPECIAL] + [(piece, -99.0) for piece in BYTES]
    return sentencepiece(models.Unigram([*pieces, *((p, -1.0) for p in LETTERS)], 0, True))


def normalising():
    """It finds its special tokens after turning wide brackets into plain ones."""
    backend = byte_level()
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([tokenizers.AddedToken(name, normalized=True) for name in SPECIAL])
    return backend


KINDS = {kind.__name__: kind for kind in (byte_level, sentencepiece_bpe, sentencepiece_unigram)}


@pytest.fixture
def make_tokenizer():
    def make(kind="byte_level", template=SDAR_RULES):
        backend = normalising() if kind == "normalising" else KINDS[kind]()
        backend.add_special_tokens([] if kind == "normalising" else SPECIAL)
        backend.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in PLAIN])
        return wrap_backend(backend, chat_template=template, eos_token="<|endoftext|>")

    return make


@pytest.fixture(params=KINDS)
def tokenizer(request, make_tokenizer):
    return make_tokenizer(request.param)
