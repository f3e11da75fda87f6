"""The server adds `Lookahead` to the requests of every API, unless it is told not to."""

import pytest

from jetjax.speculation import Lookahead
from tests.server.harness import ask

CHAT = [{"role": "user", "content": "hi"}]
SETTINGS = {"model": "tiny", "seed": 0, "ignore_eos": True}
BODIES = {
    "/v1/completions": {"prompt": "hi", "max_tokens": 12},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 12},
    "/v1/responses": {"input": "hi", "max_output_tokens": 12},
    "/v1/messages": {"messages": CHAT, "max_tokens": 12},
}


@pytest.mark.parametrize("path", BODIES)
def test_a_request_or_the_operator_can_turn_it_off_and_the_text_stays(server, monkeypatch, path):
    completions, run = [], server.engine.run

    async def recording(requests, **options):
        async for update in run(requests, **options):
            completions.append(update.completion)
            yield update

    monkeypatch.setattr(server.engine, "run", recording)
    for lookahead, fields in ((True, {}), (True, {"speculation": "none"}), (False, {})):
        monkeypatch.setattr(server.service, "_lookahead", lookahead)
        assert ask(server.port, path, BODIES[path] | SETTINGS | fields)[0] == 200
    assert [each.config.speculation for each in completions] == [Lookahead(), None, None]
    ahead, plain, _ = completions
    assert (ahead.token_ids, ahead.steps) == (plain.token_ids, plain.steps)
    assert ahead.forward_passes < plain.forward_passes
