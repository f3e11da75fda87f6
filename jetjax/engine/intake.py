"""Checks and tokenises what users pass in. Every mistake is found here, before any work starts.

A prompt goes through two stages. Processing needs only the model, so it can run before
there is an engine, and the engine can be sized to its results. `Intake.fit` then compares a request
with the engine that will run it.
"""

import dataclasses
import functools
import itertools
import logging
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
from jaxtyping import Int32

from jetjax import checks
from jetjax.config import GenerationConfig, with_seed
from jetjax.engine.outputs import Failure
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from jetjax.model.config import ModelConfig
from jetjax.model.inputs import as_array
from jetjax.model.params import Params, check_token_ids
from jetjax.runtime import hosts
from jetjax.runtime.buckets import next_power_of_two
from jetjax.runtime.jax_settings import own_settings
from jetjax.sampling.cache_modes import cache_mode_for
from jetjax.sampling.noise import seed_for_prompt
from jetjax.sampling.outcome import MASKED
from jetjax.sampling.reveal import CONFIDENCES
from jetjax.sampling.speculation import METHODS, Drafter, Lookahead, SelfDraft, SelfVerify, name_of
from jetjax.sampling.tracing import SplitSampler, ignores_padding, logit_temperatures, split_sampler
from jetjax.text.codec import token_limit
from jetjax.text.prompts import (
    Hole,
    Prompts,
    Template,
    is_chat,
    list_prompts,
    prompt_token_ids,
    template_parts,
)
from jetjax.text.reply_context import expected_reply

type Configs = GenerationConfig | Sequence[GenerationConfig] | None
type LazyConfigs = GenerationConfig | Iterable[GenerationConfig] | None

_SHORT_TEXT = 4096  # Characters. Tokenising this many takes about a millisecond.
_MAX_CACHED_CONFIGS = 1024  # An endless call may bring a new config with every prompt.
_END = object()

logger = logging.getLogger("jetjax")


class Intake:
    """Makes the processed requests of one call.

    With `engine`, each request is also fitted to that engine. `across_hosts` checks that every
    process of a multi-host mesh makes the same call.
    """

    def __init__(
        self,
        params: Params,
        max_length: int | None = None,
        *,
        engine: ResolvedConfig | None = None,
        engine_is_sized: bool = False,
        across_hosts: bool = False,
        warn: bool = True,
    ) -> None:
        if params.tokenizer is not None:
            params = dataclasses.replace(params, tokenizer=params.tokenizer.pinned())
        self._params = params
        self._max_length = max_length or params.config.max_position_embeddings
        self._engine = engine
        self._engine_is_sized = engine_is_sized
        self._across_hosts = across_hosts
        self._warnings = _Warnings(params) if warn else None
        self._resolver = _ConfigResolver(params)
        self._fresh_seed = secrets.randbits(63)  # For configs that have no seed.
        if across_hosts:
            with own_settings():
                self._fresh_seed = hosts.gather(self._fresh_seed)[0]

    @own_settings()
    def process_all(
        self, prompts: Prompts, configs: Configs, first_index: int = 0
    ) -> list[ProcessedRequest]:
        """A request for each prompt, in order. One bad prompt refuses the whole call."""
        listed = list_prompts(prompts)
        shared = not isinstance(configs, list | tuple)
        own_configs: Any = [configs] * len(listed) if shared else configs
        _require_a_config_each(len(own_configs), len(listed))
        has_chat = any(map(is_chat, listed))
        requests = [
            self._process_one(
                listed[place],
                own_configs[place],
                first_index + place,
                seed_index=place if shared else 0,
                call_has_chat=has_chat,
            )
            for place in _checking_order(listed)
        ]
        requests.sort(key=lambda request: request.prompt_index)
        if self._warnings is not None:
            for prompt, request in zip(listed, requests, strict=True):
                self._warnings.check(prompt, request)
            self._warnings.finish()
        self._require_same_on_all_hosts(requests)
        return requests

    def process_lazily(
        self, prompts: Prompts, configs: LazyConfigs, indices: Iterable[int] | None = None
    ) -> Iterator[ProcessedRequest | Failure]:
        """Yields a request for each prompt as it is read, or a `Failure` for a refused prompt.

        Mistakes that concern the whole call are raised at once.
        """
        if not _is_lazy(prompts):
            prompts = list_prompts(prompts)
        shared = isinstance(configs, str | Mapping) or not isinstance(configs, Iterable)
        if shared:
            with own_settings():
                self._resolver.resolve(configs)
        elif isinstance(prompts, list) and isinstance(configs, Sequence):
            _require_a_config_each(len(configs), len(prompts))
        pairs = _zip_with_prompts(prompts, itertools.repeat(configs) if shared else configs, "cfg")
        if indices is None:
            indices = itertools.count()
        elif not isinstance(indices, Iterable):
            raise RequestError(f"indices must be iterable, not {indices!r:.80}", param="indices")
        return self._process_each(_zip_with_prompts(pairs, indices, "indices"), shared=shared)

    def _process_each(
        self, items: Iterable[tuple[tuple[Any, Any], Any]], *, shared: bool
    ) -> Iterator[ProcessedRequest | Failure]:
        for (prompt, config), given_index in items:
            index = checks.whole_number("each of indices", given_index, 0)
            try:
                with own_settings():
                    request = self._process_one(
                        prompt, config, index, seed_index=index if shared else 0
                    )
            except RequestError as error:
                self._require_same_on_all_hosts([])
                yield Failure(index, error)
                continue
            if self._warnings is not None:
                self._warnings.check(prompt, request)
            self._require_same_on_all_hosts([request])
            yield request
        if self._warnings is not None:
            self._warnings.finish()
        self._require_same_on_all_hosts([])

    def _process_one(
        self, prompt: Any, config: Any, index: int, *, seed_index: int, call_has_chat: bool = False
    ) -> ProcessedRequest:
        """Checks, tokenises and seeds one prompt. `seed_index` 0 keeps the config's own seed."""
        try:
            request = self._tokenised_request(prompt, config, f"prompt {index}", call_has_chat)
        except RequestError as error:
            error.prompt_index = index
            raise
        if request.config.seed is None:
            seed = seed_for_prompt(self._fresh_seed, index)
        else:
            seed = seed_for_prompt(request.config.seed, seed_index)
        seeded = with_seed(request.config, seed)
        reply = expected_reply(self._params.tokenizer, prompt, request.prompt, seeded)
        request = request._replace(prompt_index=index, config=seeded, reply=reply)
        if self._engine is None:
            return request
        return self.fit(request, self._engine, is_sized=self._engine_is_sized)

    def fit(
        self, request: ProcessedRequest, engine: ResolvedConfig, *, is_sized: bool
    ) -> ProcessedRequest:
        """Ends a `max_tokens` of None where the cache ends, and refuses what still cannot fit.

        An engine that was sized to its requests shortens them only if memory limited its cache.
        """
        too_long = request.cache_positions > engine.cache_positions
        if request.unlimited_config is not None and (too_long or not is_sized):
            with own_settings():
                shorter = self._unlimited_request(
                    request.prompt,
                    request.unlimited_config,
                    request.max_tokens,
                    engine.cache_positions,
                )
            request = shorter._replace(
                prompt_index=request.prompt_index,
                config=with_seed(shorter.config, request.config.seed),
                reply=request.reply,
            )
        _require_room(request, engine)
        return request

    def _tokenised_request(
        self, prompt: Any, config: Any, name: str, call_has_chat: bool
    ) -> ProcessedRequest:
        variables = getattr(config, "chat_template_kwargs", None)
        if variables and not (call_has_chat or is_chat(prompt)):
            raise RequestError(
                "is no chat, so chat_template_kwargs would have no effect",
                subject=name,
                param="chat_template_kwargs",
            )
        if isinstance(prompt, Template):
            with token_limit(self._max_length):
                parts = template_parts(self._params, prompt, name)
            return self._infilling_request(parts, config, name)
        with token_limit(self._max_length):
            ids = prompt_token_ids(self._params, prompt, name, variables)
        return self._completion_request(ids, config, name)

    def _completion_request(self, prompt: list[int], config: Any, name: str) -> ProcessedRequest:
        room = self._max_length - len(prompt)
        if room < 1:
            raise _too_long(
                name,
                f"is too long: it has {len(prompt)} tokens, and max_length, which must also hold a "
                f"new token, is {self._max_length}",
            )
        asked = (config if isinstance(config, GenerationConfig) else GenerationConfig).max_tokens
        if asked is None:
            # Guidance holds the canvas twice in one slot, and a slot has `max_length` positions.
            positions = self._max_length if config.cfg_scale > 0 else None
            return self._unlimited_request(prompt, config, room, positions)
        if asked > room and self._params.config.full_attention:
            # Here the length of the canvas shapes the result, so the config itself is shortened.
            # That must come before the sampler is traced, for a block as long as the canvas.
            request = self._resolver.resolve(config, max_tokens=room)
        else:
            request = self._resolver.resolve(config)
        return request._replace(prompt=prompt, max_tokens=min(asked, room))

    def _unlimited_request(
        self, prompt: list[int], config: GenerationConfig, room: int, cache_positions: int | None
    ) -> ProcessedRequest:
        """For a `max_tokens` of None: `room` new tokens, or as many as `cache_positions` hold."""
        request = self._resolver.resolve(config)
        if cache_positions is not None:
            branches = 2 if request.guided else 1
            canvas = (cache_positions - request.required_speculative) // branches
            longest = canvas - (request.block_length - 1)  # The last block may run past the end.
            room = max(min(room, longest - len(prompt)), 1)
        request = self._resolver.resolve(config, max_tokens=room)
        return request._replace(prompt=prompt, unlimited_config=config)

    def _infilling_request(self, parts: list[Any], config: Any, name: str) -> ProcessedRequest:
        prompt, *rest = parts
        lengths = [part.length if isinstance(part, Hole) else len(part) for part in rest]
        total = len(prompt) + sum(lengths)
        if total > self._max_length:
            raise _too_long(
                name, f"is too long: it has {total} tokens, and max_length is {self._max_length}"
            )
        template = np.full(sum(lengths), MASKED, np.int32)
        holes = []
        for part, end, length in zip(rest, itertools.accumulate(lengths), lengths, strict=True):
            if isinstance(part, Hole):
                holes.append(slice(end - length, end))
            else:
                template[end - length : end] = part
        request = self._resolver.resolve(config, max_tokens=len(template), stop=())
        request = request._replace(prompt=prompt, template=template, holes=tuple(holes))
        _require_compatible(request, name)
        return request

    def _require_same_on_all_hosts(self, requests: Sequence[ProcessedRequest]) -> None:
        if self._across_hosts:
            with own_settings():
                hosts.require_same("prompts and settings", [*map(_fingerprint, requests)])


@own_settings()
def check_config(params: Params, config: GenerationConfig) -> None:
    """Raises the `RequestError` that every prompt would get under this config, if there is one."""
    _ConfigResolver(params).resolve(config)


def _is_lazy(prompts: Any) -> bool:
    """Whether `prompts` is an iterable, such as a generator, that should not be read in advance."""
    in_memory = isinstance(prompts, Sequence | Mapping | Set) or hasattr(prompts, "shape")
    return isinstance(prompts, Iterable) and not in_memory


def _zip_with_prompts(prompts: Any, values: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Pairs each prompt with a value. `values` may be endless, but may not end first."""
    remaining = iter(values)
    for count, prompt in enumerate(prompts):
        value = next(remaining, _END)
        if value is _END:
            raise RequestError(f"{name} ended after {count} prompts: pass one for each", param=name)
        yield prompt, value


def _require_a_config_each(configs: int, prompts: int) -> None:
    if configs != prompts:
        raise RequestError(
            f"got {configs} configs for {prompts} prompts: pass one, or one for each prompt",
            param="cfg",
        )


def _checking_order(prompts: Sequence[Any]) -> list[int]:
    """The prompts' indices, in an order that finds a bad prompt before most text is tokenised.

    Short prompts come first, then the longest text, and then the other long texts, shortest first.
    """
    sizes = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts]
    short = [index for index, size in enumerate(sizes) if size <= _SHORT_TEXT]
    long = sorted((size, index) for index, size in enumerate(sizes) if size > _SHORT_TEXT)
    return short + [index for _, index in long[-1:] + long[:-1]]


def _too_long(
    name: str, problem: str, param: str = "prompt", prompt_index: int | None = None
) -> RequestError:
    return RequestError(
        problem,
        subject=name,
        param=param,
        code=CONTEXT_LENGTH_EXCEEDED,
        prompt_index=prompt_index,
    )


def _require_room(request: ProcessedRequest, engine: ResolvedConfig) -> None:
    """Refuses a request that could not finish even with the whole engine to itself."""
    name = f"prompt {request.prompt_index}"
    if request.cache_positions > engine.cache_positions:
        raise _too_long(
            name,
            f"can never fit: its {len(request.prompt)} tokens and {request.max_tokens} new ones "
            f"need {request.cache_positions} places in the cache, which has "
            f"{engine.cache_positions}. Lower max_tokens, or raise num_pages or memory_fraction",
            "max_tokens",
            request.prompt_index,
        )
    if not request.guided:
        return
    mode = request.cache_mode
    span = request.block_length * (1 + mode.in_order) if mode.exact else request.canvas_end
    if request.cache_positions > engine.slot_length or 2 * span > engine.step_capacity:
        raise _too_long(
            name,
            f"is too long for cfg_scale, which runs its {request.canvas_end} positions twice: "
            "lower max_tokens, or raise the engine's max_length and max_step_tokens",
            "cfg_scale",
            request.prompt_index,
        )


def _fingerprint(request: ProcessedRequest) -> Any:
    """What hosts compare to check that they run the same request.

    It leaves out the code of a sampler or a drafter, whose address differs between processes.
    """
    method: Any = request.config.speculation
    comparable = {
        "sampler": [parameter.tolist() for parameter in request.sampler.parameters],
        "speculation": method.num_tokens if isinstance(method, Drafter) else method,
        "grammar": getattr(request.config.grammar, "source", None),  # Its repr is shortened.
    }
    return request.prompt, request.template.tolist(), vars(request.config) | comparable


class _ConfigResolver:
    """Builds the part of a request that does not depend on its prompt, once for each config.

    The caches are keyed by identity, since a sampler need not be hashable. Each entry keeps the
    object alive, so that its id cannot be reused.
    """

    def __init__(self, params: Params) -> None:
        self._params = params
        self._requests: dict[Any, tuple[Any, ProcessedRequest]] = {}
        self._samplers: dict[Any, tuple[Any, SplitSampler]] = {}

    def resolve(self, given: Any, **changes: Any) -> ProcessedRequest:
        """A request with no prompt yet. `changes` replace fields of the config."""
        key = (id(given), *changes.items())
        if key not in self._requests:
            config = GenerationConfig() if given is None else given
            if not isinstance(config, GenerationConfig):
                problem = f"cfg must be a GenerationConfig, not {config!r:.80}"
                raise RequestError(problem, param="cfg")
            if changes:
                changes["min_tokens"] = min(config.min_tokens, changes["max_tokens"])
                config = dataclasses.replace(config, **changes)
            for cache in (self._requests, self._samplers):
                if len(cache) >= _MAX_CACHED_CONFIGS:
                    cache.clear()
            self._requests[key] = (given, self._build(config.for_model(self._params.config)))
        return self._requests[key][1]

    def _build(self, config: Any) -> ProcessedRequest:
        model = self._params.config
        stop_ids = self._stop_ids(config)
        _require_an_allowed_token(config, model, stop_ids)
        confidence = config.confidence
        has_filter = config.top_k > 0 or config.top_p < 1 or config.min_p > 0
        if confidence == "filtered" and not has_filter:
            confidence = "unfiltered"  # So that banned ids stay in the softmax.
        self_draft = isinstance(config.speculation, SelfDraft)
        mode = cache_mode_for(
            model.family, config.cache, config.block_length, self_draft=self_draft
        )
        num_steps = 1 if mode.causal else config.denoising_steps
        try:
            sampler = self._split_sampler(config, stop_ids)
            temperatures = logit_temperatures(config.sampler, num_steps)
            first_noise = _first_noise(config, model)
        except ValueError as error:  # Its cause holds the traceback of the user's sampler.
            raise RequestError(str(error), param="sampler") from error.__cause__
        request = ProcessedRequest(
            prompt_index=0,
            prompt=[],
            config=config,
            block_length=1 if self_draft else config.block_length,
            num_steps=num_steps,
            confidence=CONFIDENCES.index(confidence),
            sampler=sampler,
            max_tokens=config.max_tokens,
            stop_ids=stop_ids,
            mask_id=model.mask_token_id if model.has_mask else None,
            tokenizer=self._params.tokenizer,
            cache_mode=mode,
            required_speculative=_required_speculative(config),
            logit_temperatures=temperatures,
            first_noise=first_noise,
        )
        _require_compatible(request)
        if config.grammar is None:
            return request
        from jetjax.grammar.compiled import compile_for  # It imports llguidance, which is slow.

        with checks.attributed_to("grammar"):
            return request._replace(grammar=compile_for(config.grammar, self._params))

    def _stop_ids(self, config: GenerationConfig) -> frozenset[int]:
        ids = set(config.stop_token_ids)
        if not config.ignore_eos:
            ids.update(self._params.config.stop_token_ids)
        if config.stop:
            if self._params.tokenizer is None:
                problem = "stop strings need a tokenizer, and this model has none"
                raise RequestError(problem, param="stop")
            # The decoded text may leave special tokens out, so those are caught by id.
            special = self._params.tokenizer.special_ids
            ids.update(special[stop] for stop in config.stop if stop in special)
        return frozenset(ids)

    def _split_sampler(self, config: Any, stop_ids: frozenset[int]) -> SplitSampler:
        model = self._params.config
        width = _sampler_width(config, model)
        key = (id(config.sampler), width, stop_ids)
        if key not in self._samplers:
            split = split_sampler(
                config.sampler, width, model.vocab_size, stop_ids, bool(model.gemma)
            )
            self._samplers[key] = (config.sampler, split)
        return self._samplers[key][1]


def _require_an_allowed_token(
    config: GenerationConfig, model: ModelConfig, stop_ids: frozenset[int]
) -> None:
    if not config.allowed_token_ids:
        return
    drawable, banned = model.drawable_ids(), stop_ids if config.min_tokens else ()
    if not any(drawable[token] and token not in banned for token in config.allowed_token_ids):
        raise RequestError(
            "allowed_token_ids has no token that can be drawn: the mask never is, nor an id that "
            "no token has, nor a stop id before min_tokens",
            param="allowed_token_ids",
        )


def _required_speculative(config: Any) -> int:
    if isinstance(config.speculation, SelfDraft):
        return config.block_length - 1
    return 2 * config.block_length if isinstance(config.speculation, SelfVerify) else 0


def _sampler_width(config: Any, model: ModelConfig) -> int:
    """The block length that the sampler is compiled for.

    Dream's block is its whole completion, so each value of `max_tokens` would compile a program.
    To avoid that, the block is padded to a power of two, unless the padding could be observed.
    """
    if isinstance(config.speculation, SelfDraft):
        return 1
    one_block = model.family.time_schedule and config.block_length == config.max_tokens
    observed = config.grammar or config.speculation or config.trace or config.top_logprobs
    if one_block and config.cache == "none" and not observed and ignores_padding(config.sampler):
        return next_power_of_two(config.block_length)
    return config.block_length


def _first_noise(config: Any, model: ModelConfig) -> Int32[np.ndarray, "noise_length"]:
    given = getattr(config.sampler, "first_noise", None)
    if given is None:
        return np.zeros(0, np.int32)
    ids = np.asarray(as_array("a sampler's noise", given, int, ("canvases", config.block_length)))
    check_token_ids("a sampler's noise", ids, model)
    return ids.astype(np.int32).ravel()


def _require_compatible(request: ProcessedRequest, name: str | None = None) -> None:
    """Refuses settings that cannot be combined. With `name`, the message starts with that."""
    for param, one, other, reason in _conflicts(request):
        problem = f"{one} cannot be combined with {other}: {reason}"
        raise RequestError(f": {problem}" if name else problem, subject=name, param=param)


def _conflicts(request: ProcessedRequest) -> Iterator[tuple[str, str, str, str]]:
    """Yields each conflict: the setting to blame, the two things that clash, and the reason.

    docs/reference/requests.md lists them under "What cannot be combined".
    """
    config, sampler, mode = request.config, request.sampler.traced, request.cache_mode
    revising = "a sampler that revises or returns done"
    no_mask = "it has no mask to put in the prompt's place"
    if mode.causal:
        model = "a causal model" if request.mask_id is None else "autoregressive decoding"
        if request.holes:
            yield "prompt", "a Template's holes", model, "it sees nothing that follows a hole"
        if request.guided:
            reason = no_mask if request.mask_id is None else "it reads no masks"
            yield "cfg_scale", "cfg_scale", model, reason
        if sampler.samples_filled:
            yield "sampler", revising, model, "each of its tokens is final at once"
    from_noise = mode.encodes and not mode.seeded
    if from_noise:
        if request.guided:
            yield "cfg_scale", "cfg_scale", "DiffusionGemma", no_mask
        if config.grammar is not None:
            yield "grammar", "grammar", "DiffusionGemma", "no token is fixed until its canvas ends"
    if len(request.first_noise):
        noise = "a sampler's noise"
        if not from_noise:
            yield "sampler", noise, "this model", "only DiffusionGemma starts from noise"
        if request.holes:
            yield "sampler", noise, "a Template", "both say what a canvas starts from"
    if config.grammar is not None:
        if sampler.samples_filled:
            yield "grammar", "grammar", revising, "a grammar reads the output once, from the left"
        if request.holes:
            reason = "a hole's text could leave no way to the given tokens"
            yield "grammar", "grammar", "a Template", reason
        if config.allowed_token_ids:
            yield "grammar", "grammar", "allowed_token_ids", "together they could allow no token"
    if isinstance(config.speculation, METHODS):
        method = f"speculation={name_of(config.speculation)}"
        for other, reason in speculation_conflicts(request):
            yield "speculation", method, other, reason
    if mode.narrows:
        cache = f"cache={config.cache!r}"
        reason = f"it needs each {'sub-' * mode.sub_block}block to fill once, from masks"
        if sampler.samples_filled:
            yield "cache", cache, revising, reason
        if config.grammar is not None and mode.sub_block:
            yield "cache", cache, "grammar", reason
        if request.holes:
            yield "cache", cache, "a Template", reason
    if request.holes and not request.prompt:
        template = "a Template that starts with a hole"
        advice = "put a token before the hole"
        if mode.shift:
            yield "prompt", template, "a model with shifted logits", advice
        if mode.seeded:
            yield "prompt", template, "a model whose blocks start from a seed", advice
        if config.cache in ("dual", "var"):
            yield "prompt", template, f"cache={config.cache!r}", advice


def speculation_conflicts(request: ProcessedRequest) -> Iterator[tuple[str, str]]:
    config, sampler = request.config, request.sampler.traced
    if sampler.keeps_state or sampler.samples_filled or request.sampler.extra_steps:
        stateful = "a sampler that keeps state, revises or takes extra steps"
        yield stateful, "a guessed state is known by its tokens alone"
    if sampler.keeps_records:
        yield "a sampler that returns a record", "the host does not see the steps that it skips"
    if request.guided:
        yield "cfg_scale", "a guessed state has no unconditional branch"
    if isinstance(config.speculation, SelfVerify | SelfDraft) and sampler.chooses_tokens:
        yield "a sampler that chooses tokens", "its draft must be sampled from the model"
    if isinstance(config.speculation, SelfDraft):
        if config.trace:
            yield "trace", "the host does not see its drafts"
        if config.sub_block_length:
            yield "sub_block_length", "a draft is filled by its threshold alone"
    if isinstance(config.speculation, Lookahead):
        if config.trace:
            yield "trace", "the host does not see the steps that it skips"
        if request.logit_temperatures is not None:
            yield "a logit_temperature", "its guesses belong to other steps"


class _Warnings:
    """Warns of prompts that run, but hardly as their user meant. Each kind comes once a call."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self._warned_of_context = False
        self._warned_of_mask = False
        self._prompt_lengths: set[int] = set()
        self._first_padded: int | None = None

    def check(self, prompt: Any, request: ProcessedRequest) -> None:
        model = self._params.config
        trained = model.family.trained_context
        if not self._warned_of_context and trained and request.canvas_end > trained:
            self._warned_of_context = True
            logger.warning(
                "prompt %d and its completion take %d positions; %s was trained on %d",
                request.prompt_index,
                request.canvas_end,
                model.model_type,
                trained,
            )
        if not self._warned_of_mask and _holds_mask(request):
            self._warned_of_mask = True
            logger.warning(
                "prompt %d holds the mask token, which stays as it is. To fill holes in a prompt, "
                "pass a jetjax.Template with a Hole for each",
                request.prompt_index,
            )
        self._prompt_lengths.add(len(request.prompt))
        if self._first_padded is None and self._looks_padded(prompt, request.prompt):
            self._first_padded = request.prompt_index

    def finish(self) -> None:
        """Warns of a tokenizer's padded batch, which is known by its prompts' equal lengths."""
        if self._first_padded is not None and len(self._prompt_lengths) == 1:
            logger.warning(
                "prompt %d starts or ends with the pad token, which the model reads like any "
                "other. Prompts need no padding: pass the texts, or each one's own ids",
                self._first_padded,
            )

    def _looks_padded(self, prompt: Any, ids: list[int]) -> bool:
        tokenizer = self._params.tokenizer
        if tokenizer is None or len(self._prompt_lengths) > 1:
            return False
        if isinstance(prompt, str | Template) or is_chat(prompt):
            return False
        pad, starts_with_pad = self._padding
        first = 1 if starts_with_pad else 0  # Some tokenizers use one token to start and to pad.
        return pad in ids[first : first + 1] or pad == ids[-1]

    @functools.cached_property
    def _padding(self) -> tuple[int | None, bool]:
        """The pad token, and whether the tokenizer also starts every text with it."""
        tokenizer: Any = self._params.tokenizer
        return tokenizer.pad_token_id, tokenizer.start_ids() == [tokenizer.pad_token_id]


def _holds_mask(request: ProcessedRequest) -> bool:
    mask = request.mask_id
    return mask is not None and (mask in request.prompt or mask in request.template)
