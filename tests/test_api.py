"""What `generate` and `stream` decide for the engine that they keep."""

import dataclasses

import jetjax
from jetjax.engine.sizing import resolve
from tests.helpers import config, ids


def test_without_max_tokens_they_run_to_the_end_of_a_cache_that_memory_limits(sdar, monkeypatch):
    def with_two_pages(*arguments):
        return dataclasses.replace(resolve(*arguments), num_pages=2)

    monkeypatch.setattr("jetjax.engine.engine.resolve", with_two_pages)
    limits = jetjax.EngineConfig(page_size=16, max_sequences=8, max_step_tokens=128)
    cfg = config(max_tokens=None)
    [completion] = jetjax.generate(sdar, iter([ids(4)]), cfg, engine_config=limits)
    pieces = [update.text for update in jetjax.stream(sdar, [ids(4)], cfg, engine_config=limits)]
    assert (len(completion.token_ids), "".join(pieces)) == (25, completion.text)
