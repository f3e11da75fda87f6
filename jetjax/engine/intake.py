"""From what users pass in to checked tasks. Every mistake is found here, before any work."""

import dataclasses
import logging
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jetjax import hosts
from jetjax.config import GenerationConfig
from jetjax.decoding.noise import seed_for_prompt
from jetjax.decoding.policies import policy_for
from jetjax.decoding.reveal import CONFIDENCES, split_sampler
from jetjax.decoding.speculation import Drafter, SelfVerify
from jetjax.engine.request import Task
from jetjax.jax_settings import own_settings
from jetjax.model.params import Params
from jetjax.text.prompts import Prompts, list_prompts, prompt_token_ids

if TYPE_CHECKING:
    from jetjax.decoding.grammar.compiled import Compiled

type Configs = GenerationConfig | Sequence[GenerationConfig] | None

logger = logging.getLogger("jetjax")


@own_settings()
def make_tasks(
    params: Params,
    prompts: Prompts,
    configs: Configs,
    max_length: int | None = None,
    first_index: int = 0,
    *,
    across_hosts: bool = False,
    warn: bool = True,
) -> list[Task]:
    fresh_seed = secrets.randbits(63)
    if across_hosts:
        fresh_seed = hosts.gather(fresh_seed)[0]
    max_length = max_length or params.config.max_position_embeddings
    listed = list_prompts(prompts)
    shared = not isinstance(configs, list | tuple)
    given: Any = [configs] * len(listed) if shared else configs
    if len(given) != len(listed):
        raise ValueError(
            f"got {len(given)} configs for {len(listed)} prompts: pass one, or one for each prompt"
        )
    templates: dict[int, Task] = {}
    tasks = []
    for place, (prompt, config) in enumerate(zip(listed, given, strict=True)):
        if id(config) not in templates:
            templates[id(config)] = _template(params, config)
        template, name = templates[id(config)], f"prompt {first_index + place}"
        ids = prompt_token_ids(params, prompt, name)
        if len(ids) >= max_length:
            raise ValueError(
                f"{name} is too long: it has {len(ids)} tokens, and max_length, "
                f"which must also hold a new token, is {max_length}"
            )
        task = _within(params, template, config, max_length - len(ids))
        seed, index = task.config.seed, place * shared
        seed = seed_for_prompt(fresh_seed, place) if seed is None else seed_for_prompt(seed, index)
        seeded = dataclasses.replace(task.config, seed=seed)
        tasks.append(task._replace(prompt_index=first_index + place, prompt=ids, config=seeded))
    if warn:
        warn_past_trained_context(params, tasks)
    if across_hosts:
        hosts.require_same("prompts and settings", [*map(_fingerprint, tasks)])
    return tasks


def require_fit(tasks: Sequence[Task], cache_positions: int) -> None:
    """Refuses what could not finish even with the whole cache to itself."""
    task = max(tasks, key=lambda task: task.cache_positions, default=None)
    if task is not None and task.cache_positions > cache_positions:
        raise ValueError(
            f"prompt {task.prompt_index} can never fit: its {len(task.prompt)} tokens and "
            f"{task.max_tokens} new ones need {task.cache_positions} places in the cache, which "
            f"has {cache_positions}. Lower max_tokens, or raise num_pages or memory_fraction"
        )


def _template(params: Params, config: Any) -> Task:
    """All of a task that does not depend on its prompt."""
    config = GenerationConfig() if config is None else config
    if not isinstance(config, GenerationConfig):
        raise ValueError(f"cfg must be a GenerationConfig, not {config!r:.80}")
    model, tokenizer = params.config, params.tokenizer
    config = config.for_model(model)
    stop_ids = {*config.stop_token_ids, *(() if config.ignore_eos else model.stop_token_ids)}
    if config.stop:
        if tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this model has none")
        # Special tokens never appear in the text, so they are caught by id.
        stop_ids.update(tokenizer.special_ids[s] for s in config.stop if s in tokenizer.special_ids)
    # Without a filter the two are one, and banned ids stay in the softmax.
    unfiltered = config.confidence == "filtered" and config.top_k == 0 and config.top_p == 1
    sampler = split_sampler(config.sampler, config.block_length, model.vocab_size)
    if isinstance(config.speculation, SelfVerify) and sampler.chooses_tokens:
        raise ValueError(
            "speculation=SelfVerify cannot be combined with a sampler that chooses tokens: "
            "its draft must be drawn from the model"
        )
    return Task(
        prompt_index=0,
        prompt=[],
        config=config,
        block_length=config.block_length,
        num_steps=1 if model.causal else config.denoising_steps,
        confidence=CONFIDENCES.index("unfiltered" if unfiltered else config.confidence),
        sampler=sampler,
        max_tokens=config.max_tokens,
        stop_ids=frozenset(stop_ids),
        mask_id=None if model.causal else model.mask_token_id,
        tokenizer=tokenizer,
        policy=policy_for(model.family, config.cache),
        needed_side=2 * config.block_length * isinstance(config.speculation, SelfVerify),
        grammar=_compiled_grammar(params, config),
    )


def _compiled_grammar(params: Params, config: Any) -> "Compiled | None":
    if config.grammar is None:
        return None
    from jetjax.decoding.grammar.compiled import compile_for

    specials = params.tokenizer.special_ids if params.tokenizer else ()
    if strings := [string for string in config.stop if string not in specials]:
        raise ValueError(
            f"grammar cannot be combined with stop={strings[0]!r}, which could cut the output "
            "short of what the grammar requires"
        )
    return compile_for(config.grammar, params)


def _within(params: Params, template: Task, config: GenerationConfig | None, room: int) -> Task:
    """Under full attention the canvas shapes the result, so the resolved config is cut too."""
    if template.max_tokens <= room or not params.config.full_attention:
        return template._replace(max_tokens=min(template.max_tokens, room))
    config = config or GenerationConfig()
    cut = dataclasses.replace(config, max_tokens=room, min_tokens=min(config.min_tokens, room))
    return _template(params, cut)


def warn_past_trained_context(params: Params, tasks: Sequence[Task]) -> None:
    """Once for all of them."""
    context = params.config.family.trained_context
    for task in tasks:
        if context and task.canvas_end > context:
            message = "prompt %d and its completion take %d positions; %s was trained on %d"
            logger.warning(
                message, task.prompt_index, task.canvas_end, params.config.model_type, context
            )
            return


def _fingerprint(task: Task) -> Any:
    """Without a sampler's or a drafter's code, whose address differs between processes."""
    leaves = [leaf.tolist() for leaf in task.sampler.leaves]
    method: Any = task.config.speculation
    method = method.num_tokens if isinstance(method, Drafter) else method
    grammar = getattr(task.config.grammar, "source", None)  # Its repr is cut short.
    stable = {"sampler": leaves, "speculation": method, "grammar": grammar}
    return task.prompt, vars(task.config) | stable
