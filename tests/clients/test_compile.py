"""`torch.compile` traces with the eager backend here, which finds what Dynamo cannot follow without a C++ build."""

import pytest
import torch
import transformers

from tests.cases import assert_close, random_ids
from tests.tiny import NAMES

IDS = random_ids(2, 12)
MASK = (torch.arange(12) >= torch.tensor([[3], [0]])).long()
GREEDY = {"attention_mask": MASK, "max_new_tokens": 3, "do_sample": False}


@pytest.fixture
def graphs():
    torch.compiler.reset()
    yield []
    torch.compiler.reset()


@pytest.fixture
def backend(graphs):
    def record(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    return record


def test_a_compiled_model_has_the_same_logits_and_gradients(load, backend, graphs):
    def step(module):
        model.zero_grad()
        outputs = module(IDS, attention_mask=MASK, labels=IDS)
        outputs.loss.backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
        return outputs.loss, outputs.logits, gradients

    model = load("mobius").train()
    assert_close(step(torch.compile(model, backend=backend)), step(model))
    assert graphs


def test_a_compiled_model_generates_the_same(load, backend, graphs):
    model = load("gpt-oss")
    expected = model.generate(IDS, **GREEDY)
    assert torch.equal(torch.compile(model, backend=backend).generate(IDS, **GREEDY), expected)
    model.compile(backend=backend)  # The wrapper above hands `generate` to the uncompiled model.
    assert torch.equal(model.generate(IDS, **GREEDY), expected)
    assert graphs


@pytest.mark.parametrize("name", NAMES)
def test_a_static_cache_with_a_compile_config_needs_no_compilation(name, load, backend, graphs):
    model, settings = load(name), transformers.CompileConfig(backend=backend, mode=None)
    settings._compile_all_devices = True  # Transformers would otherwise compile only on a GPU.
    for options in ({}, {"num_beams": 2}, {"output_hidden_states": True, "return_dict_in_generate": True}):
        expected = model.generate(IDS, **GREEDY, **options)
        actual = model.generate(IDS, **GREEDY, **options, cache_implementation="static", compile_config=settings)
        assert torch.equal(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))
    assert not graphs
