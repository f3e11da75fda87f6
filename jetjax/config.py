"""The settings of one generation and of an engine. Both are checked when they are built.

Each field's metadata declares the setting once, for the checks here and for the command line:
- `help` describes it;
- `type` is int, float or bool for a number or a flag, and `bounds` limits a number;
- `choices` lists the names that it may be;
- `check` validates any other kind of value, and returns it in a plain, hashable form;
- `optional` allows None where the default is something else.
"""

import dataclasses
import difflib
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal, NoReturn

import jax
import numpy as np

from jetjax import checks
from jetjax.errors import RequestError
from jetjax.grammar.grammar import Grammar, check_grammar
from jetjax.model.config import MAX_BLOCK_LENGTH, ModelConfig
from jetjax.model.params import Params
from jetjax.sampling import samplers, speculation
from jetjax.sampling.block import Sampler
from jetjax.sampling.cache_modes import CACHES, WHOLE_CANVAS
from jetjax.sampling.jaxpr_key import array_key
from jetjax.sampling.reveal import CONFIDENCES
from jetjax.sampling.speculation import Method, check_method, require_suited
from pallas_kernels.backends import BACKENDS, Backend

MOST_BIASES = 1024
MOST_TOP_LOGPROBS = 20
_INT32_MAX = 2**31 - 1
_MAX_WRAPPER_DEPTH = 3  # How many samplers may wrap another one in JSON.
_FIELDS_WITH_CODE = ("sampler", "speculation")
_RECOMMENDED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Arguments of transformers' `apply_chat_template` that are not for the template.
_NOT_FOR_TEMPLATES = {
    *("conversation", "messages", "chat_template", "tokenize", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    "tokenizer_kwargs",
}


class FrozenDict(dict[Any, Any]):
    """A hashable dict. Unlike a mapping proxy, it works with JSON, pickle and `asdict`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a config cannot be changed: make another with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def _integer(help: str, low: int, high: float = math.inf) -> dict[str, Any]:
    return {"help": help, "type": int, "bounds": {"low": low, "high": high}}


def _number(
    help: str, low: float, high: float = math.inf, *, above_low: bool = False
) -> dict[str, Any]:
    bounds = {"low": low, "high": high, "above_low": above_low}
    return {"help": help, "type": float, "bounds": bounds}


def _flag(help: str) -> dict[str, Any]:
    return {"help": help, "type": bool}


def _choice(help: str, choices: Collection[str]) -> dict[str, Any]:
    return {"help": help, "choices": choices}


def _custom(help: str, check: Callable[[str, Any], Any]) -> dict[str, Any]:
    return {"help": help, "check": check}


def _check_fields(config: Any) -> None:
    """Replaces each field that is not at its default by its checked, plain value."""
    for setting in dataclasses.fields(config):
        value = getattr(config, setting.name)
        if value is setting.default or (value is None and setting.metadata.get("optional")):
            continue
        with checks.attributed_to(setting.name):
            object.__setattr__(config, setting.name, _check(setting.name, value, setting.metadata))


def _check(name: str, value: Any, metadata: Mapping[str, Any]) -> Any:
    if "check" in metadata:
        return metadata["check"](name, value)
    if "choices" in metadata:
        return checks.one_of(name, value, metadata["choices"])
    if metadata["type"] is bool:
        return checks.flag(name, value)
    if metadata["type"] is int:
        return checks.whole_number(name, value, **metadata["bounds"])
    return checks.real_number(name, value, **metadata["bounds"])


def _check_stop(name: str, value: Any) -> tuple[str, ...]:
    strings = checks.several(value)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name} must hold non-empty strings, not {value!r:.80}")
    return strings


def _check_logit_bias(name: str, value: Any) -> FrozenDict | None:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict of token ids to numbers, not {value!r:.80}")
    if len(value) > MOST_BIASES:
        raise ValueError(f"{name} takes up to {MOST_BIASES:,} tokens, not {len(value):,}")
    # JSON makes strings of the keys.
    keys = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in value)
    biases = (checks.real_number(f"each value of {name}", v, -1e30, 1e30) for v in value.values())
    return FrozenDict(zip(checks.token_ids(name, keys), biases, strict=True)) or None


def _check_allowed_ids(name: str, value: Any) -> tuple[int, ...]:
    if not (ids := checks.token_ids(name, value)):
        raise ValueError(f"{name} is empty: pass None to allow all tokens")
    return ids


def _check_template_variables(name: str, value: Any) -> FrozenDict | None:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, not {value!r:.80}")
    if refused := sorted(_NOT_FOR_TEMPLATES & value.keys()):
        raise ValueError(f"{name} cannot set {refused[0]}, which is not a template's variable")
    try:
        return FrozenDict(json.loads(json.dumps(dict(value)))) or None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} must hold only what JSON can: {error}") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """The settings of one generation. A field that is left as None takes the model's default.

    A config is immutable and hashable. Use `dataclasses.replace` to change one.
    `dataclasses.asdict` gives JSON from which the config can be built again, unless it holds a
    sampler, a grammar or a speculation method as an object.

    Attributes:
        max_tokens: The most tokens to generate. The limit is exact, even in the middle of a block.
            The model's context can shorten it. None generates until the context or the KV cache is
            full.
        min_tokens: Generate at least this many tokens before a stop token or a stop string can end
            the output. In a `Template`, this keeps stop tokens out of the holes.
        temperature: The sampling temperature. 0 is greedy, and probabilities and entropies are then
            reported at temperature 1.
        top_k: Sample only from the k likeliest tokens, and from any that tie with the last. 0 or -1
            turns this off.
        top_p: Sample only from the likeliest tokens whose probabilities add up to this value. It
            applies after `top_k`, except for Dream, where it applies first.
        repetition_penalty: The penalty of transformers. It counts the prompt and the revealed
            tokens at all other positions, and applies before temperature.
        block_length: The tokens in a block, from 1 to 1,024. It is 1 for a causal model. Under full
            attention it may also equal `max_tokens`, however large that is.
        denoising_steps: The most steps that one block takes. The default is the block length, or 48
            for DiffusionGemma.
        sampler: The rule that chooses which masked positions each step reveals. It is a built-in
            name, an object from `jetjax.samplers` or your own function.
        confidence: Which probability of the sampled token a sampler sees. `"unfiltered"` is the
            probability after temperature. `"filtered"` is after top-k and top-p too, and is the
            default for Dream, LLaDA2 and Fast-dLLM v2. `"untempered"` comes from the raw logits,
            and is the default for LLaDA and Nemotron.
        cache: The cache mode, which says which keys and values a step reuses.
        stop: Strings that end the output. One may contain the text of a special token. In a chat,
            stop strings do not apply within the reasoning.
        stop_token_ids: Token ids that end the output, besides the checkpoint's own end-of-text and
            end-of-turn tokens.
        ignore_eos: If true, the checkpoint's own stop tokens do not end the output. `stop` and
            `stop_token_ids` still do.
        n: The number of samples for each prompt.
        seed: Makes the output repeatable. None picks a new seed. Prompts that share a config each
            get a seed that is derived from this one. With one config for each prompt, the output
            depends only on that prompt and its config.
        grammar: A `Grammar` that the output must match, or a JSON schema, or a list of choices.
        jump_forward: Whether text that the grammar forces is written without denoising steps.
        speculation: A method from `jetjax.speculation`, or its name.
        min_p: Drop the tokens whose probability is below this share of the top token's. It applies
            before `top_k` and `top_p`.
        presence_penalty: Subtracted from the logit of every token that appears at another position
            of the completion. It ranges from -2 to 2.
        frequency_penalty: Like `presence_penalty`, but subtracted once for each appearance.
        logit_bias: A dict from token ids to the values to add to their logits, with up to 1,024
            entries.
        allowed_token_ids: If set, only these tokens are sampled.
        skip_special_tokens: Whether `text` leaves out special tokens. The markers of reasoning and
            of tool calls are always kept.
        top_logprobs: How many alternatives to report for each token, up to 20.
        cfg_scale: The strength of LLaDA's classifier-free guidance. The logits are `u + (cfg_scale
            + 1) * (c - u)`, where `c` is the normal prediction, and `u` is the prediction with the
            prompt and a template's tokens masked. Guidance doubles a request's work and its use of
            the cache, so the request can be about half as long.
        chat_template_kwargs: Variables for the chat template, such as `tools`, `enable_thinking`
            and `continue_final_message`.
        trace: Whether to record every step's statistics in `Completion.trace`.
        sub_block_length: If set, a block is filled from the left in parts of this length. The
            default is 8 for Fast-dLLM v2.
    """

    max_tokens: int | None = field(
        default=256,
        metadata=_integer("the most new tokens, or none for no limit", 1) | {"optional": True},
    )
    min_tokens: int = field(
        default=0, metadata=_integer("the fewest tokens before a stop can end the output", 0)
    )
    temperature: float = field(
        default=1.0, metadata=_number("the sampling temperature; 0 is greedy", 0)
    )
    top_k: int = field(
        default=0,
        metadata=_integer("keep the k likeliest tokens; 0 or -1 keeps all", -1, _INT32_MAX),
    )
    top_p: float = field(
        default=1.0,
        metadata=_number("keep the likeliest tokens up to this mass", 0, 1, above_low=True),
    )
    repetition_penalty: float = field(
        default=1.0, metadata=_number("above 1, discourages repeated tokens", 0, above_low=True)
    )
    block_length: int | None = field(default=None, metadata=_integer("tokens in a block", 1))
    denoising_steps: int | None = field(
        default=None, metadata=_integer("the most steps that a block takes", 1, _INT32_MAX)
    )
    sampler: str | Sampler | None = field(
        default=None, metadata=_custom("which masks each step fills", samplers.check_sampler)
    )
    confidence: str | None = field(
        default=None, metadata=_choice("which probability of a token the sampler sees", CONFIDENCES)
    )
    cache: str | None = field(
        default=None, metadata=_choice("which keys and values a step reuses", CACHES)
    )
    stop: Sequence[str] = field(
        default=(), metadata=_custom("strings that end the output", _check_stop)
    )
    stop_token_ids: Sequence[int] = field(
        default=(), metadata=_custom("token ids that end the output", checks.token_ids)
    )
    ignore_eos: bool = field(
        default=False, metadata=_flag("go on past the model's own stop tokens")
    )
    n: int = field(default=1, metadata=_integer("samples for each prompt", 1))
    seed: int | None = field(default=None, metadata=_integer("makes the output repeatable", 0))
    grammar: Grammar | Mapping[str, Any] | Sequence[str] | type | None = field(
        default=None, metadata=_custom("a language for the output", check_grammar)
    )
    jump_forward: bool = field(
        default=True, metadata=_flag("skip the steps for text that the grammar forces")
    )
    speculation: str | Method | None = field(
        default=None, metadata=_custom("a method that saves forward passes", check_method)
    )
    min_p: float = field(
        default=0.0, metadata=_number("drop tokens below this share of the top probability", 0, 1)
    )
    presence_penalty: float = field(
        default=0.0,
        metadata=_number("subtracted from the logit of each token that has appeared", -2, 2),
    )
    frequency_penalty: float = field(
        default=0.0, metadata=_number("subtracted from a token's logit for each appearance", -2, 2)
    )
    logit_bias: Mapping[int, float] | None = field(
        default=None, metadata=_custom("what to add to each token id's logit", _check_logit_bias)
    )
    allowed_token_ids: Sequence[int] | None = field(
        default=None, metadata=_custom("the only token ids to sample", _check_allowed_ids)
    )
    skip_special_tokens: bool = field(
        default=True, metadata=_flag("leave special tokens out of the text")
    )
    top_logprobs: int = field(
        default=0, metadata=_integer("alternatives to report for each token", 0, MOST_TOP_LOGPROBS)
    )
    cfg_scale: float = field(
        default=0.0, metadata=_number("the strength of classifier-free guidance", 0)
    )
    chat_template_kwargs: Mapping[str, Any] | None = field(
        default=None, metadata=_custom("variables for the chat template", _check_template_variables)
    )
    trace: bool = field(default=False, metadata=_flag("report each step's statistics"))
    sub_block_length: int | None = field(
        default=None,
        metadata=_integer("fill a block from the left in parts this long", 1, _INT32_MAX),
    )

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.top_k == -1:  # vLLM's way to turn it off.
            object.__setattr__(self, "top_k", 0)
        # Under full attention, one block can hold a completion of any length.
        if self.block_length not in (None, self.max_tokens):
            checks.whole_number("block_length", self.block_length, 1, MAX_BLOCK_LENGTH)
        if self.min_tokens > (self.max_tokens or math.inf):
            raise RequestError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})",
                param="min_tokens",
            )

    def __eq__(self, other: object) -> bool:
        """Compares field by field. Arrays in a sampler or a drafter compare by their contents."""
        return type(other) is type(self) and self._key(_comparable) == other._key(_comparable)

    def __hash__(self) -> int:
        return hash(self._key(type))

    def _key(self, convert: Callable[[Any], Any]) -> tuple[Any, ...]:
        """The fields' values, with `convert` applied to those that can hold the user's objects."""
        values = {setting.name: getattr(self, setting.name) for setting in dataclasses.fields(self)}
        for name in _FIELDS_WITH_CODE:
            values[name] = convert(values[name])
        return tuple(values.values())

    @classmethod
    def from_dict(
        cls,
        values: Mapping[str, Any],
        *,
        base: "GenerationConfig | None" = None,
        samplers: Mapping[str, Sampler] | None = None,
    ) -> "GenerationConfig":
        """Reads settings from parsed JSON. Fields that `values` lacks are taken from `base`.

        It accepts everything that the constructor accepts, and also these forms:

        - A `sampler` or a `speculation` as `{"name": "confidence_threshold", "threshold": 0.8}`.
          The samplers `end_last`, `epsilon_random` and `sequential_first` take an inner `sampler`,
          nested up to three deep.
        - A negative `seed`, as OpenAI's API allows. It is taken modulo `2**64`.
        - The `grammar` `{"type": "text"}`, which is OpenAI's `response_format` for free text.

        A name is looked up only among the built-in ones and in `samplers`, a mapping from names to
        your own samplers. So `values` can never supply or import code. An unknown key or a bad
        value raises a `RequestError` whose `param` is that key.
        """
        if not isinstance(values, Mapping):
            raise RequestError(f"the settings must be a dict, not {values!r:.80}")
        if not isinstance(base, GenerationConfig | None):
            raise RequestError(f"base must be a GenerationConfig, not {base!r:.80}")
        names = [setting.name for setting in dataclasses.fields(cls)]
        settings = {}
        for name, value in values.items():
            if name not in names:
                raise _unknown_setting(str(name)[:80], names)
            with checks.attributed_to(name):
                settings[name] = _from_json(name, value, samplers or {})
        return cls(**settings) if base is None else dataclasses.replace(base, **settings)

    @classmethod
    def recommended(cls, params: Params, **changes: Any) -> "GenerationConfig":
        """Returns the sampling settings of the checkpoint's authors, with `changes` applied.

        They come from `generation_config.json`, or else from the family's own script. A plain
        `GenerationConfig()` applies neither.
        """
        if not isinstance(params, Params):
            raise ValueError(f"params must come from jetjax.load or init, not be {params!r:.80}")
        family = params.config.family
        given = {} if family.own_settings else json.loads(params.config.generation_config)
        settings = {name: given[name] for name in _RECOMMENDED if given.get(name) is not None}
        if (sampled := given.get("do_sample")) is not None:
            settings["temperature"] = settings.get("temperature", 1.0) if sampled else 0.0
        if params.config.gemma:
            values = given | dict(given.get("sampler_config") or {})
            names = [parameter.name for parameter in dataclasses.fields(samplers.EntropyRenoise)]
            parameters = {name: values[name] for name in names if name in values}
            settings["sampler"] = samplers.EntropyRenoise(**parameters)
            settings["denoising_steps"] = given.get("max_denoising_steps")
        return cls(**{**family.recommended, **settings, **changes})

    def for_model(self, model: ModelConfig) -> "GenerationConfig":
        """This config with the model's defaults filled in."""
        family = model.family
        if self.cache not in (None, *family.caches):
            raise RequestError(
                f"cache={self.cache!r} does not apply to model_type {model.model_type!r}, "
                f"which takes {', '.join(family.caches)}",
                param="cache",
            )
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if ids := getattr(self, name):
                with checks.attributed_to(name):
                    checks.whole_number(f"each of {name}", max(ids), 0, model.vocab_size - 1)
        cache = self.cache or family.caches[0]
        if model.gemma:  # DiffusionGemma's blocks always start at the end of the prompt.
            cache = "anchored"
        if self.max_tokens is None and cache in WHOLE_CANVAS:
            raise RequestError(
                f"max_tokens=None cannot be combined with cache={cache!r}, under which the model "
                "sees a mask for every token to come: give a number",
                param="max_tokens",
            )
        with checks.attributed_to("block_length"):
            block_length = model.resolve_block_length(self.block_length, self.max_tokens or 1)
        if model.seeded and block_length > 1 and self.denoising_steps == 1 and not self.speculation:
            raise RequestError(
                f"denoising_steps must be at least 2 for model_type {model.model_type!r}, since a "
                "block's first step gives only its first token",
                param="denoising_steps",
            )
        if self.speculation is not None:
            with checks.attributed_to("speculation"):
                method = check_method("speculation", self.speculation)
                require_suited(method, model, cache, block_length)
        return dataclasses.replace(
            self,
            block_length=block_length,
            denoising_steps=self.denoising_steps or family.denoising_steps or block_length,
            sub_block_length=self.sub_block_length or family.sub_block_length,
            sampler=_default_sampler(model) if self.sampler is None else self.sampler,
            confidence=self.confidence or family.confidence,
            cache=cache,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """An engine's limits. A field that is left as None is chosen for the model and the device.

    Attributes:
        max_sequences: How many sequences run at once. The default is 256, or 64 on a CPU. For
            DiffusionGemma it is at most the number of blocks that fill one pass.
        max_length: The most tokens in a prompt plus its completion. The default is the model's
            context, and at most 8,192 under full attention.
        max_step_tokens: The most tokens in one forward pass. The default is 8,192, or less if
            memory is short, and 512 on a CPU. A block that is larger than this still runs whole,
            and so does the text that a step runs under full attention.
        page_size: The tokens in one page of the KV cache. Prefixes are shared in whole pages.
        num_pages: The size of the KV cache in pages. Set either this or `memory_fraction`.
        memory_fraction: The KV cache's share of the free memory. The default is 0.9, or up to 2 GiB
            on a CPU. The cache is never larger than `max_sequences` sequences can fill.
        prefix_cache: Whether prompts with the same prefix share pages.
        backend: Which kernels run: `"auto"`, `"mosaic"`, `"triton"` or `"xla"`.
        speculation_tokens: Speculation backs off once a pass has this many tokens, which can be up
            to 512. The default is 256, or 64 on a CPU, or 512 for a tiny model.
        cache_dtype: `"fp8"` makes the KV cache hold about twice as many tokens. The default is the
            model's dtype.
    """

    max_sequences: int | None = field(
        default=None,
        metadata=_integer(
            "sequences that run at once, while the rest wait (default: 256, or 64 on a CPU)",
            1,
            _INT32_MAX,
        ),
    )
    max_length: int | None = field(
        default=None,
        metadata=_integer(
            "the most tokens in a prompt and its completion (default: the model's context, "
            "and at most 8,192 under full attention)",
            2,
        ),
    )
    max_step_tokens: int | None = field(
        default=None,
        metadata=_integer(
            "the most tokens in a forward pass. More run long prompts sooner, and leave less "
            "memory for the KV cache (default: up to 8,192, or 512 on a CPU)",
            1,
            _INT32_MAX,
        ),
    )
    page_size: int = field(
        default=64,
        metadata=_integer(
            "tokens in a page of the KV cache, the unit of prefix sharing. It is not the "
            "length of a diffusion block (default: 64)",
            1,
            _INT32_MAX,
        ),
    )
    num_pages: int | None = field(
        default=None,
        metadata=_integer(
            "pages in the KV cache (default: as memory_fraction allows)", 1, _INT32_MAX
        ),
    )
    memory_fraction: float | None = field(
        default=None,
        metadata=_number(
            "the KV cache's share of the memory that the weights leave (default: 0.9, or up "
            "to 2 GiB on a CPU)",
            0,
            1,
            above_low=True,
        ),
    )
    prefix_cache: bool = field(
        default=True, metadata=_flag("whether prompts that start alike share pages (default: true)")
    )
    backend: Backend | Literal["auto"] = field(
        default="auto",
        metadata=_choice(
            f"which kernels run: {', '.join(BACKENDS)} or auto (default: auto)", ("auto", *BACKENDS)
        ),
    )
    speculation_tokens: int | None = field(
        default=None,
        metadata=_integer(
            "the size of a pass, in tokens, beyond which speculation backs off (default: 256, "
            "or 64 on a CPU)",
            1,
            512,
        ),
    )
    cache_dtype: Literal["fp8"] | None = field(
        default=None,
        metadata=_choice(
            "fp8 makes the KV cache hold about twice the tokens (default: the model's dtype)",
            ("fp8",),
        ),
    )

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.num_pages is not None and self.memory_fraction is not None:
            raise ValueError("num_pages and memory_fraction both size the cache: give only one")


def with_seed(config: GenerationConfig, seed: int | None) -> GenerationConfig:
    """A copy of `config` with a seed that is known to be valid.

    Every prompt gets such a copy, and `dataclasses.replace` would check all fields again.
    """
    seeded = object.__new__(type(config))
    vars(seeded).update(vars(config), seed=seed)
    return seeded


def _unknown_setting(name: str, names: Sequence[str]) -> RequestError:
    close = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"
    return RequestError(f"unknown setting {name!r}: {advice}", param=name)


def _from_json(name: str, value: Any, registered: Mapping[str, Sampler]) -> Any:
    """Converts the forms that only JSON needs to those that the constructor takes."""
    if name == "seed" and type(value) is int and value < 0:
        return value % 2**64
    if name == "grammar" and isinstance(value, Mapping) and value == {"type": "text"}:
        return None
    if name == "sampler" and isinstance(value, Mapping):
        return _sampler_from_json(value, registered)
    if name == "sampler" and isinstance(value, str):
        return registered.get(checks.one_of(name, value, {**samplers.BY_NAME, **registered}), value)
    if name == "speculation" and isinstance(value, Mapping):
        methods = {key: type(method) for key, method in speculation.BY_NAME.items()}
        return _instantiate(name, value, methods)
    return value


def _sampler_from_json(
    spec: Mapping[str, Any], registered: Mapping[str, Sampler], depth: int = 0
) -> Sampler:
    """Builds a sampler from its name. One that wraps another has it under the key "sampler"."""
    classes = {name: type(sampler) for name, sampler in samplers.BY_NAME.items()}
    name = checks.one_of(
        "sampler", spec.get("name"), {**classes, **samplers.WRAPPERS, **registered}
    )
    if name in registered:
        if len(spec) > 1:
            raise ValueError(f"the sampler {name} takes no settings")
        return registered[name]
    if name not in samplers.WRAPPERS:
        return _instantiate("sampler", spec, classes)
    if depth == _MAX_WRAPPER_DEPTH:
        raise ValueError(f"a sampler can be wrapped at most {_MAX_WRAPPER_DEPTH} times")
    parameters = dict(spec)
    inner = parameters.pop("sampler", None)
    if inner is None:
        raise ValueError(f'the sampler {name} needs a "sampler" to wrap')
    inner_spec = inner if isinstance(inner, Mapping) else {"name": inner}
    inner = _sampler_from_json(inner_spec, registered, depth + 1)
    return _instantiate("sampler", parameters, samplers.WRAPPERS, sampler=inner)


def _instantiate(
    setting: str, spec: Mapping[str, Any], classes: Mapping[str, Any], **built: Any
) -> Any:
    """Builds the class that `spec["name"]` names, from the rest of `spec` and from `built`."""
    parameters = dict(spec)
    name = checks.one_of(setting, parameters.pop("name", None), classes)
    known = {parameter.name: parameter.type for parameter in dataclasses.fields(classes[name])}
    for key, value in parameters.items():
        if key not in known:
            takes = ", ".join(known) or "none"
            raise ValueError(f"the {setting} {name} has no setting {key!r:.80}: it takes {takes}")
        if type(value) not in (int, float, str) and known[key] is not bool:
            raise ValueError(f"the {setting}'s {key} must be a number or a name, not {value!r:.40}")
    try:
        return classes[name](**parameters, **built)
    except ValueError as error:
        raise ValueError(f"the {setting} {name}: {error}") from None


def _default_sampler(model: ModelConfig) -> str | Sampler:
    family = model.family
    if model.default_sampler or family.threshold is None:
        return model.default_sampler or family.sampler
    sampler: Any = samplers.BY_NAME[family.sampler]
    return sampler.replace(threshold=family.threshold)


def _comparable(value: Any) -> Any:
    """Makes a value safe for `==`, which an array answers with another array."""
    if isinstance(value, np.ndarray | jax.Array):
        is_number = value.ndim == 0 and isinstance(value.dtype, np.dtype)
        return value.item() if is_number else array_key(value)
    if dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        compared = (each.name for each in dataclasses.fields(value) if each.compare)
        return type(value), [_comparable(getattr(value, name)) for name in compared]
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [*map(_comparable, value)]
    return value
