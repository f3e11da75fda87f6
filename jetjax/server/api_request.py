"""`ApiRequest`, the one form in which the service runs a request, and how a body becomes one.

Reading a body tokenises its prompts and compiles its grammar, so it belongs in a thread.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jetjax import checks
from jetjax.config import GenerationConfig
from jetjax.engine import ProcessedRequest
from jetjax.errors import CONTEXT_LENGTH_EXCEEDED
from jetjax.grammar.grammar import Grammar
from jetjax.model.params import Params
from jetjax.sampling.block import Sampler
from jetjax.sampling.speculation import NO_METHOD
from jetjax.server import protocol, tools
from jetjax.server.errors import ApiError, bad_request, refusing
from jetjax.server.input_limits import require_small_input
from jetjax.server.protocol import Json
from jetjax.text.chat import check_messages, with_parsed_arguments
from jetjax.text.codec import token_limit
from jetjax.text.prompts import Hole, Template, is_chat, prompt_token_ids
from jetjax.text.reply_context import default_reply_length, expected_reply

type Registered = Mapping[str, Sampler] | None  # The operator's own samplers, by name.

# vLLM's kinds of grammar. Each is a key of `structured_outputs`, and a field after "guided_".
_GRAMMAR_KINDS: dict[str, Callable[[Any], Grammar]] = {
    "json": Grammar.json_schema,
    "regex": Grammar.regex,
    "choice": Grammar.choice,
    "grammar": Grammar.lark,
}
_ANY_OBJECT = {"type": "object"}
_FEWEST_COUNTED_TOKENS = 1 << 18


class ServedModel(NamedTuple):
    """What reading a body needs to know of the server."""

    params: Params
    max_length: int
    process: Callable[[list[Any], GenerationConfig], list[ProcessedRequest]]
    samplers: Registered = None

    def config(self, settings: Json) -> GenerationConfig:
        base = GenerationConfig.recommended(self.params)
        return GenerationConfig.from_dict(settings, base=base, samplers=self.samplers)

    @property
    def most_counted_tokens(self) -> int:
        """The limit on a text that is tokenised without having to fit the engine."""
        return max(2 * self.max_length, _FEWEST_COUNTED_TOKENS)


class Scoring(NamedTuple):
    """The prompts' log-probabilities that a request asks for."""

    field: str  # The field that asks, for errors.
    top: int  # The alternatives for each token.
    block_length: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ApiRequest:
    """What to generate, and what the reply holds."""

    requests: list[ProcessedRequest]  # One for each prompt.
    chat: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    every_step: bool
    return_token_ids: bool
    return_tokens_as_token_ids: bool
    include_stop_string: bool
    logprobs: bool
    prompt_logprobs: int | None
    scoring: Scoring | None
    chooses_speculation: bool  # If not, the server's default applies.
    generates: bool = True  # False for a `max_tokens` of 0.
    include_reasoning: bool = True
    echoes: list[str] | None = None  # With `echo`, the text of each prompt.
    repeated_fields: Json = dataclasses.field(default_factory=dict)  # For a Responses reply.

    @property
    def samples(self) -> int:
        return sum(request.config.n for request in self.requests)


def read_completion(content: Json, model: ServedModel) -> ApiRequest:
    body = protocol.CompletionBody.parse(content)
    _check_stream_options(body)
    is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts: list[Any] = [body.prompt] if is_single else list(body.prompt)
    settings, fields = _settings(body)
    settings["top_logprobs"] = body.logprobs or 0
    generates = not _asks_for_prompt_alone(body, settings)
    if not generates:
        settings["max_tokens"] = 1  # A config needs at least 1. The request never runs.
    with refusing("prompt", fields):
        config = model.config(settings)
        if body.truncate_prompt_tokens is not None or not body.add_special_tokens:
            ids = _prompt_ids(model, body, prompts, config)
        else:
            ids = prompts
        if body.suffix:
            requests = _middle_requests(model, body, ids, config)
        else:
            requests = model.process(ids, config)
    shown = prompts if body.truncate_prompt_tokens is None else ids
    echoes = [_prompt_text(model.params, prompt) for prompt in shown] if body.echo else None
    scoring = _scoring(body, model.params, config, body.logprobs if body.echo else None)
    own = {"logprobs": body.logprobs is not None, "echoes": echoes, "generates": generates}
    return _api_request(body, requests, scoring=scoring, **own)


def read_chat(content: Json, model: ServedModel) -> ApiRequest:
    params, process = model.params, model.process
    body = protocol.ChatBody.parse(content)
    _check_stream_options(body)
    if body.top_logprobs and not body.logprobs:
        raise bad_request("top_logprobs", "needs logprobs to be true")
    messages, variables = read_conversation(body)
    choice = _tool_choice(body, variables.get("tools"))
    settings, fields = _settings(body)
    settings |= {"top_logprobs": body.top_logprobs, "chat_template_kwargs": variables}
    settings.setdefault("max_tokens", default_reply_length(params.config, settings.get("cache")))
    fields |= {name: name for name in ("top_logprobs", "chat_template_kwargs", "tools")}
    choice = choice._replace(answer=settings.get("grammar"))
    if choice.needs_grammar:  # The grammar for the tools includes the one for the answer.
        settings.pop("grammar", None)
    with refusing("messages", fields):
        config = model.config(settings)
        if body.truncate_prompt_tokens is not None or body.add_special_tokens:
            [ids] = _prompt_ids(model, body, [messages], config)
            [request] = process([ids], dataclasses.replace(config, chat_template_kwargs=None))
            reply = expected_reply(params.tokenizer, messages, ids, config)
        else:
            [request] = process([messages], config)
            reply = request.reply
    reply = reply._replace(tool_names=tuple(choice.functions), several_calls=choice.several)
    if choice.needs_grammar:
        # That grammar depends on whether the rendered prompt has opened the reasoning. A required
        # call, or an answer under a grammar, leaves no room for reasoning.
        if choice.required or choice.answer is not None:
            reply = reply._replace(start="answer")
        with refusing("tools"):
            grammar = tools.reply_grammar(choice, reply)
        config = dataclasses.replace(config, grammar=grammar, chat_template_kwargs=None)
        with refusing("messages", fields | {"grammar": "tools"}):
            [request] = process([request.prompt], config)
    own = {"logprobs": body.logprobs, "include_reasoning": body.include_reasoning}
    scoring = _scoring(body, params, config)
    return _api_request(body, [request._replace(reply=reply)], scoring=scoring, **own)


def read_conversation(body: protocol.Conversation) -> tuple[list[Json], Json]:
    """The messages as a chat template expects them, and the template's variables."""
    variables = dict(body.chat_template_kwargs)
    if body.tools:
        variables["tools"] = body.tools
    if effort := body.reasoning_effort:  # Templates know one of these two names.
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    if body.continue_final_message:
        variables["continue_final_message"] = True
    if body.add_generation_prompt == body.continue_final_message:  # The default is the opposite.
        variables["add_generation_prompt"] = body.add_generation_prompt
    for message in body.messages:
        if message.get("role") == "assistant" and message.get("content") is None:
            message["content"] = ""  # Clients leave out empty content.
    with refusing("messages"):
        messages = [with_parsed_arguments(message) for message in check_messages(body.messages)]
    return messages, variables


def _api_request(
    body: protocol.GenerationBody, requests: list[ProcessedRequest], **own: Any
) -> ApiRequest:
    options = body.stream_options
    return ApiRequest(
        requests=requests,
        chat=isinstance(body, protocol.ChatBody),
        stream=body.stream,
        include_usage=options.include_usage,
        continuous_usage=options.continuous_usage_stats,
        every_step=options.every_step,
        return_token_ids=body.return_token_ids,
        return_tokens_as_token_ids=body.return_tokens_as_token_ids,
        include_stop_string=body.include_stop_str_in_output,
        prompt_logprobs=body.prompt_logprobs,
        chooses_speculation=body.speculation is not None,
        **own,
    )


def _check_stream_options(body: protocol.GenerationBody) -> None:
    if body.stream_options.model_fields_set and not body.stream:
        raise bad_request("stream_options", "needs stream to be true")


def _asks_for_prompt_alone(body: protocol.CompletionBody, settings: Json) -> bool:
    is_zero = type(settings.get("max_tokens")) is int and settings["max_tokens"] == 0
    return is_zero and (body.echo or body.prompt_logprobs is not None)


def _scoring(
    body: protocol.GenerationBody,
    params: Params,
    config: GenerationConfig,
    echoed_top: int | None = None,
) -> Scoring | None:
    if body.prompt_logprobs is not None:
        with refusing("prompt_logprobs"):
            params.config.require_no_canvas("scoring", "it has no mask to hide a token with")
        top = max(body.prompt_logprobs, echoed_top or 0)
        return Scoring("prompt_logprobs", top, config.block_length)
    if echoed_top is None or params.config.gemma:  # DiffusionGemma echoes nulls.
        return None
    return Scoring("echo", echoed_top, config.block_length)


def _prompt_ids(
    model: ServedModel, body: protocol.GenerationBody, prompts: list[Any], config: GenerationConfig
) -> list[list[int]]:
    """The prompts' ids under the body's `add_special_tokens` and `truncate_prompt_tokens`."""
    params, kept = model.params, body.truncate_prompt_tokens
    require_small_input(prompts, config, params.config.vocab_size)
    if kept == 0:
        raise bad_request("truncate_prompt_tokens", "must be at least 1, or -1 for all that fits")
    if kept == -1:
        kept = _room_for_prompt(model, body, config)

    def tokenise(index: int, prompt: Any) -> list[int]:
        ids = prompt_token_ids(params, prompt, f"prompt {index}", config.chat_template_kwargs)
        if params.tokenizer and isinstance(prompt, str) and not body.add_special_tokens:
            ids = params.tokenizer.codec.encode(prompt)
        elif params.tokenizer and is_chat(prompt) and body.add_special_tokens:
            start = params.tokenizer.start_ids()
            ids = ids if ids[:1] == start else start + ids
        return ids[-kept:] if kept else ids

    with token_limit(model.most_counted_tokens if kept else model.max_length):
        return [tokenise(index, prompt) for index, prompt in enumerate(prompts)]


def _room_for_prompt(
    model: ServedModel, body: protocol.GenerationBody, config: GenerationConfig
) -> int:
    """How many tokens of a prompt fit beside the completion and any suffix."""
    room, tokenizer = model.max_length - (config.max_tokens or 1), model.params.tokenizer
    if tokenizer and isinstance(body, protocol.CompletionBody) and body.suffix:
        with token_limit(model.max_length):
            room -= len(tokenizer.continuation_ids(body.suffix))
    if room < 1:
        message = f"max_tokens leaves no room for a prompt in a max_length of {model.max_length}"
        raise ApiError(400, message, "max_tokens", CONTEXT_LENGTH_EXCEEDED)
    return room


def _middle_requests(
    model: ServedModel, body: protocol.CompletionBody, prompts: list[Any], config: GenerationConfig
) -> list[ProcessedRequest]:
    """Requests that fill a hole of `max_tokens` between each prompt and the suffix."""
    if body.echo:
        raise bad_request("suffix", "cannot be combined with echo")
    if model.params.config.causal:
        raise bad_request("suffix", "needs a diffusion model, and this one is causal")
    require_small_input(prompts, config, model.params.config.vocab_size)
    with checks.attributed_to("max_tokens"):
        hole = Hole(checks.whole_number("max_tokens", config.max_tokens, 1, model.max_length))
    requests = model.process([Template(prompt, hole, body.suffix) for prompt in prompts], config)
    # A template's own config has no stop strings, since they do not apply to a whole template.
    return [
        each._replace(
            config=dataclasses.replace(each.config, stop=config.stop), only_first_hole=True
        )
        for each in requests
    ]


def _prompt_text(params: Params, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    return params.tokenizer.text(prompt, special_tokens=True) if params.tokenizer else ""


def _settings(body: protocol.GenerationBody) -> tuple[Json, dict[str, str]]:
    """The body's settings for `GenerationConfig.from_dict`, and the field that gave each one."""
    settings: Json = {}
    fields: dict[str, str] = {}
    for setting, field, value in _given_settings(body):
        if value is None or (setting, value) == ("speculation", NO_METHOD):
            continue
        if setting in settings and settings[setting] != value:
            raise bad_request(field, f"cannot be combined with {fields[setting]}")
        settings[setting] = value
        fields[setting] = field
    return settings, fields


def _given_settings(body: protocol.GenerationBody) -> Iterator[tuple[str, str, Any]]:
    """Yields (setting, field, value). Several of the API's fields can give the same setting."""
    for name in protocol.SETTINGS:
        if name != "grammar":
            yield name, name, getattr(body, name)
    yield "max_tokens", "max_completion_tokens", body.max_completion_tokens
    for field in protocol.GRAMMAR_FIELDS:
        if (value := getattr(body, field)) is not None:
            with refusing(field):
                grammar = _grammar(field, value)
            yield "grammar", field, grammar


def _grammar(field: str, value: Any) -> Grammar | None:
    if field == "response_format":
        return _response_format_grammar(value)
    if field == "structured_outputs":
        return _structured_outputs_grammar(value)
    if field.startswith("guided_"):
        return _GRAMMAR_KINDS[field.removeprefix("guided_")](value)
    grammar: Any = GenerationConfig.from_dict({"grammar": value}).grammar
    return grammar


def _response_format_grammar(response_format: protocol.ResponseFormat) -> Grammar | None:
    if response_format["type"] == "text":
        return None
    if response_format["type"] == "json_object":
        return Grammar.json_schema(_ANY_OBJECT)
    json_schema = response_format.get("json_schema")
    if json_schema is None or "schema" not in json_schema:
        raise ValueError("the type json_schema needs json_schema.schema")
    return Grammar.json_schema(json_schema["schema"])


def _structured_outputs_grammar(options: Json) -> Grammar:
    """vLLM's clients send the options that they do not use as null or false."""
    kinds = (*_GRAMMAR_KINDS, "json_object")
    given = [key for key, value in options.items() if value is not None and value is not False]
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(kinds)}")
    kind = checks.one_of("kind", given[0], kinds)
    if kind == "json_object":
        return Grammar.json_schema(_ANY_OBJECT)
    return _GRAMMAR_KINDS[kind](options[kind])


def _tool_choice(body: protocol.ChatBody, given_tools: Any) -> tools.ToolChoice:
    functions: dict[str, protocol.Function] = {}
    for tool in protocol.ToolList.parse({"tools": given_tools}).tools:
        name = tool["function"]["name"]
        if name in functions:
            raise bad_request("tools", f"has two functions named {name!r:.80}")
        functions[name] = tool["function"]
    if not isinstance(body.tool_choice, str):
        name = body.tool_choice["function"]["name"]
        with refusing("tool_choice"):
            checks.one_of("function", name, functions)
        return tools.ToolChoice({name: functions[name]}, required=True, several=False)
    if body.tool_choice == "required" and not functions:
        raise bad_request("tool_choice", "needs tools")
    return tools.ToolChoice(
        {} if body.tool_choice == "none" else functions,
        required=body.tool_choice == "required",
        several=body.parallel_tool_calls,
    )
