"""Each family behind the server, with the settings that its checkpoint recommends."""

import pytest

import jetjax
from tests.helpers import golden_model, small_engine
from tests.server.harness import running


@pytest.mark.slow
@pytest.mark.parametrize("family", ["diffusion_gemma", "llada2", "fast_dllm_v2", "llada", "dream"])
def test_a_reply_and_its_stream_are_what_generate_gives(family):
    params, chat = golden_model(family), [{"role": "user", "content": "Hello there"}]
    cfg = jetjax.GenerationConfig.recommended(params, max_tokens=40, seed=1)
    [expected] = small_engine(params).generate([chat], [cfg])
    request = {"model": "tiny", "messages": chat, "max_tokens": 40, "seed": 1}
    with running(params) as server:
        create = server.client.chat.completions.create
        [whole] = create(**request, extra_body={"return_token_ids": True}).choices
        chunks = create(**request, stream=True, stream_options={"every_step": True})
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        [unlimited] = create(model="tiny", messages=chat, seed=1).choices
    assert (whole.token_ids, whole.steps) == (expected.token_ids, expected.steps)
    assert streamed == (whole.message.content or "") == expected.message["content"]
    assert unlimited.finish_reason in ("stop", "length")
