"""The routes."""

import asyncio
import base64
import functools
import hashlib
import time
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import jax
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jetjax import checks
from jetjax.config import GenerationConfig
from jetjax.model.loading import load
from jetjax.model.params import Params
from jetjax.server import limits, orders
from jetjax.server.errors import ApiError, blaming, json_response, refuse
from jetjax.server.guards import read_body
from jetjax.server.service import Service
from jetjax.server.settings import SAMPLERS, Fields
from jetjax.text.codec import token_limit
from jetjax.text.prompts import prompt_token_ids

_FEWEST_COUNTED_TOKENS = 1 << 18  # /tokenize takes this many, even if the context is shorter.


def make_app(service: Service, examples: list[str], *, admin: bool) -> FastAPI:
    """Builds the routes and the page. `examples` are prompts for the page to offer."""
    app = FastAPI(openapi_url=None)  # Its pages of docs would load scripts from the internet.
    app.include_router(_openai_routes(service, examples))
    app.include_router(_own_routes(service))
    if admin:
        app.include_router(_admin_routes(service))

    async def explain(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "the body was cut short")
        return ApiError.of(error).response()

    for kind in (HTTPException, ClientDisconnect, ApiError, ValueError, RuntimeError):
        app.add_exception_handler(kind, explain)
    return app


def _openai_routes(service: Service, examples: list[str]) -> APIRouter:
    router, model = APIRouter(prefix="/v1"), service.params.config
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jetjax",
    }
    card |= {"max_model_len": service.engine.max_length, "block_length": model.block_length}
    card |= {"samplers": [] if model.causal else list(SAMPLERS), "examples": examples}

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return service.response(await read_body(request, service.client_seconds), orders.read_chat)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return service.response(
            await read_body(request, service.client_seconds), orders.read_completions
        )

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.require_model(name)
        return json_response(card)

    return router


def _own_routes(service: Service) -> APIRouter:
    router, params, (page, policy) = APIRouter(), service.params, _page()
    most_tokens = max(2 * service.engine.max_length, _FEWEST_COUNTED_TOKENS)

    @router.get("/")
    async def index() -> Response:
        return Response(page, headers={"content-security-policy": policy}, media_type="text/html")

    @router.get("/health")
    async def health() -> Response:
        service.require_healthy()
        return json_response({"status": "ok"})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, service.client_seconds)
        ids = await service.read(body, functools.partial(_tokenize, params, most_tokens))
        return json_response(
            {"tokens": ids, "count": len(ids), "max_model_len": service.engine.max_length}
        )

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, service.client_seconds)
        text = await service.read(body, functools.partial(_detokenize, params, most_tokens))
        return json_response({"prompt": text})

    return router


def _admin_routes(service: Service) -> APIRouter:
    """The routes for sleeping, waking and new weights, with vLLM's names where it has them."""
    router, engine = APIRouter(), service.engine

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": engine.stats.asleep})

    @router.post("/sleep")
    async def sleep(request: Request) -> Response:
        with blaming("level"):
            level = checks.one_of("level", request.query_params.get("level", "1"), ("1", "2"))
        body = await read_body(request, service.client_seconds)
        await service.read(body, Fields.require_all_taken)
        await engine.sleep(keep_weights=level == "1")
        return await is_sleeping()

    @router.post("/wake_up")
    async def wake_up() -> Response:
        await engine.wake()
        return await is_sleeping()

    @router.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        body = await read_body(request, service.client_seconds)
        fields = await service.read(body, lambda fields: fields)
        path = fields.take("path")
        fields.require_all_taken()
        with blaming("path"):
            await engine.update_params(await asyncio.to_thread(_load_on_host, path, service))
        return json_response({"path": path})

    return router


def _load_on_host(path: Any, service: Service) -> Params:
    """Loads new weights into host memory, since the device has no room for a second copy."""
    if not isinstance(path, str) or not path or not (folder := Path(path).absolute()).is_dir():
        raise refuse("path", "must name a folder on the server")
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            return load(folder, dtype=service.dtype, progress=False)
    except OSError as error:
        raise ValueError(str(error)) from error


def _tokenize(params: Params, most_tokens: int, fields: Fields) -> list[int]:
    """The ids that the same prompt or messages would give the model."""
    prompt, special = fields.take("prompt"), fields.flag("add_special_tokens", True)
    variables: Mapping[str, Any] | None = None
    if prompt is None:
        prompt, variables = orders.read_messages(fields)
    elif not isinstance(prompt, str):
        raise refuse("prompt", "must be a string")
    fields.require_all_taken()
    with blaming("prompt" if variables is None else "messages"), token_limit(most_tokens):
        config = GenerationConfig(chat_template_kwargs=variables)
        limits.require_small_input([prompt], config, params.config.vocab_size)
        variables = config.chat_template_kwargs
        ids = prompt_token_ids(params, prompt, "the prompt", variables) if prompt else []
    if not special and isinstance(prompt, str) and params.tokenizer is not None:
        return params.tokenizer.codec.encode(prompt)
    return ids


def _detokenize(params: Params, most_tokens: int, fields: Fields) -> str:
    tokens = fields.take("tokens")
    fields.require_all_taken()
    with blaming("tokens"):
        if not isinstance(tokens, list) or params.tokenizer is None:
            raise ValueError("it must be a list of ids, and the model must have a tokenizer")
        checks.whole_number("the number of tokens", len(tokens), 0, most_tokens)
        ids = checks.token_ids("tokens", tokens)
        checks.whole_number("each of tokens", max(ids, default=0), 0, params.config.vocab_size - 1)
    return params.tokenizer.text(ids, special_tokens=True)


def _page() -> tuple[str, str]:
    """The page as one document, and a policy that lets no other script run in it."""
    folder = resources.files("jetjax.server") / "page"
    page, sources = (folder / "index.html").read_text("utf-8"), []
    for tag, file in (("style", "page.css"), ("script", "page.js")):
        content = (folder / file).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{content}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        sources.append(f"{tag}-src 'sha256-{digest}'")
    rest = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    return page, "; ".join(rest + sources)
