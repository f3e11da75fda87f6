"""What makes a model another one, for a job that is continued."""

import copy
import dataclasses

import jax
import numpy as np
import pytest

import jetjax
from jetjax.jobs.fingerprint import fingerprint
from jetjax.model.checkpoint.tensors import sources
from jetjax.model.rope import Rope
from tests.helpers import GOLDEN, golden_model


@pytest.mark.parametrize("family", ["sdar_moe", "dream"])
def test_a_change_to_any_one_tensor_shows(family):
    params = golden_model(family)
    leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, params.weights))
    seen, count = {fingerprint(params)}, 1
    for place, source in enumerate(sources(params.config)):
        tensors = source.split(leaves[place])
        for name in tensors:
            changed = source.join((tensors | {name: tensors[name] + 1}).values(), np.float32)
            weights = structure.unflatten([*leaves[:place], changed, *leaves[place + 1 :]])
            seen.add(fingerprint(dataclasses.replace(params, weights=weights)))
            count += 1
    assert len(seen) == count > len(leaves) + 1


@pytest.mark.parametrize("place", [(10, 3), (511, 63)])
def test_the_least_change_to_one_value_shows(sdar, place):
    head = np.array(sdar.weights["head"])
    head[place] = np.nextafter(head[place], np.float32(9))
    changed = dataclasses.replace(sdar, weights=sdar.weights | {"head": head})
    assert fingerprint(changed) != fingerprint(sdar)


def test_the_config_and_the_chat_template_count(sdar):
    tokenizer = copy.deepcopy(sdar.tokenizer)
    tokenizer.chat_template += " "
    others = [
        dataclasses.replace(sdar, config=dataclasses.replace(sdar.config, rope=Rope(theta=5.0))),
        dataclasses.replace(sdar, tokenizer=tokenizer),
        dataclasses.replace(sdar, tokenizer=None),
    ]
    assert len({*map(fingerprint, [sdar, *others])}) == 4


@pytest.mark.skipif(jax.local_device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_the_mesh_does_not_count(quantize):
    meshes = (None, jetjax.make_mesh(data=2, tensor=2))
    models = (jetjax.load(GOLDEN / "sdar", mesh=mesh, quantize=quantize) for mesh in meshes)
    assert len({*map(fingerprint, models)}) == 1
