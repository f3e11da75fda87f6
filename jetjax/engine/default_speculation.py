"""Where the server and `jetjax chat` add `Lookahead` to a request that has not asked for it."""

import dataclasses

from jetjax.engine.intake import speculation_conflicts
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.model.params import Params
from jetjax.sampling.speculation import Lookahead, why_unsuited


class DefaultSpeculation:
    """Adds `Lookahead` to an engine's requests, unless it would refuse one or change its output."""

    def __init__(self, params: Params, engine: ResolvedConfig) -> None:
        self._model = params.config
        # Without batch invariance a branch differs in its last bits, which matters below float32.
        has_float8 = params.quantize == "fp8" or engine.float8_cache
        self._is_exact = engine.batch_invariant or (params.dtype.itemsize == 4 and not has_float8)
        # A CPU pays for every token of a pass, so there branches cost more time than they save.
        self._is_faster = engine.placement.device.platform != "cpu"

    def add_to(self, request: ProcessedRequest, *, on_cpu_too: bool) -> ProcessedRequest:
        config, sampler, method = request.config, request.sampler.traced, Lookahead()
        if config.speculation or not (self._is_exact and (self._is_faster or on_cpu_too)):
            return request
        speculating = request._replace(config=dataclasses.replace(config, speculation=method))
        is_ruled_out = (
            why_unsuited(method, self._model, str(config.cache), request.block_length)
            or any(speculation_conflicts(speculating))
            or sampler.has_callback  # Callbacks and prints would see the guessed states too.
            or sampler.jaxpr.effects
        )
        return request if is_ruled_out else speculating
