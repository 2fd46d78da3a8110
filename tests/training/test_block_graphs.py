"""Training from graphs gives what calling the blocks does."""

import pytest
import torch
from peft import get_peft_model
from torch.utils.checkpoint import noop_context_fn

from fleetlm.modeling.training.block_graphs import BlockGraphs
from tests.cases import assert_close, load_model, random_ids

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = ["minicpm-dense", "gpt-oss-mxfp4", "openpangu-ultra", "openpangu-pro"]


@pytest.fixture
def graphs(graphs_anywhere, monkeypatch):
    """Switches the graphs on or off."""
    finder = BlockGraphs.recorder_for
    return lambda is_on: monkeypatch.setattr(BlockGraphs, "recorder_for", finder if is_on else lambda *_: None)


def adapted(case, **options):
    model = load_model(case, DEVICE)
    torch.manual_seed(0)
    return get_peft_model(model, model.lora_config(r=4, init_lora_weights=False, **options)).train()


def batches():
    """Of one size class: right-padded, left-padded, plain and packed."""
    for seed, (rows, columns, masked) in enumerate([(2, 25, [23, 24]), (3, 13, [0, 1, 13]), (1, 40, []), (1, 64, [])]):
        ids = random_ids(rows, columns, seed, DEVICE)
        mask = torch.ones_like(ids)
        mask.view(-1)[masked] = 0
        packing = {"position_ids": torch.arange(columns, device=DEVICE)[None] % 27} if seed == 3 else {}
        yield {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)} | packing


def loss_and_gradients(model, inputs, **options):
    """All forward passes come before the backward one, as in preference training."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = sum(model(**batch, **options).loss for batch in inputs)
    loss.backward()
    return {"loss": loss.detach()} | {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


def assert_all_close(actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() <= tolerance * wanted.norm() + 1e-7, name


def captured_graphs(model):
    return [
        graph.graph for passes in model.text_stack.block_graphs.entries.values() for graph in passes.graphs.values()
    ]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_full", [False, True])
def test_gradients_are_unchanged(case, is_full, graphs):
    model = load_model(case, DEVICE).train() if is_full else adapted(case)
    options = {} if case == "minicpm-dense" else {"output_router_logits": True}
    graphs(False)
    expected = loss_and_gradients(model, batches(), **options)
    graphs(True)
    model.activation_checkpointing_enable()
    for _ in range(2):
        assert_all_close(loss_and_gradients(model, batches(), **options), expected)
    assert len(captured_graphs(model)) == 3 * 2 * model.text_stack.depth  # padded, plain and packed; two passes
    assert DEVICE == "cpu" or all(captured_graphs(model))


def test_both_passes_draw_the_same_dropout(graphs):
    model, full = adapted("minicpm-dense", lora_dropout=0.5), list(batches())[3:] * 3
    graphs(False)
    expected, state = loss_and_gradients(model, full), torch.rand(1, device=DEVICE)
    graphs(True)
    assert_all_close(loss_and_gradients(model, full), expected)
    assert torch.equal(torch.rand(1, device=DEVICE), state) and captured_graphs(model)


def test_autocast_reaches_the_backward_pass(graphs):
    model = adapted("minicpm-dense")
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
    full = list(batches())[3:] * 3
    graphs(False)
    expected = loss_and_gradients(model, full)
    graphs(True)
    assert_all_close(loss_and_gradients(model, full), expected, 1e-4)


def test_hidden_states_lie_on_the_path_to_the_loss(graphs):
    model, batch, results = adapted("minicpm-dense"), next(batches()), []
    for is_on in (False, True):
        graphs(is_on)
        outputs = model(**batch, output_hidden_states=True)
        results += torch.autograd.grad(outputs.loss, outputs.hidden_states[1])
    assert_close(*results, 1e-3)


def test_switches_between_the_passes_change_no_gradient(graphs):
    model, batch = adapted("minicpm-dense", lora_dropout=0.3), list(batches())[3]
    model.add_adapter("other", model.get_base_model().lora_config(r=2, lora_alpha=64, init_lora_weights=False))

    def gradients():
        model.train().zero_grad()
        torch.manual_seed(0)
        loss = 0
        for name in ("default", "other"):
            model.set_adapter(name)
            loss = loss + model(**batch).loss + model(**batch).loss
        for name, weight in model.eval().named_parameters():
            weight.requires_grad_("lora_" in name)
        with model.disable_adapter():
            model.set_requires_grad(["default", "other"])
            loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    graphs(False)
    expected = gradients()
    assert {"default", "other"} == {name.split(".")[-2] for name in expected}
    graphs(True)
    assert_all_close(gradients(), expected)


def test_a_block_unfrozen_later_trains(graphs):
    model, batch = load_model("minicpm-dense", DEVICE).train(), next(batches())
    graphs(True)
    block = model.model.layers[1].eval().requires_grad_(False)
    loss_and_gradients(model, [batch])
    block.requires_grad_(True)
    assert len(loss_and_gradients(model, [batch])) == 1 + len(list(model.parameters()))


def test_a_weight_overwritten_between_the_passes_raises(graphs):
    model = load_model("minicpm-dense", DEVICE).train()
    graphs(True)
    loss = model(**next(batches())).loss
    model.model.layers[0].mlp.up_proj.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_selective_checkpoints_and_evaluation_leave_no_graphs(graphs):
    model = adapted("minicpm-dense")
    graphs(True)
    loss_and_gradients(model, batches())
    assert captured_graphs(model) and not captured_graphs(model.eval())
    model.train().activation_checkpointing_enable({"use_reentrant": False, "context_fn": noop_context_fn})
    loss_and_gradients(model, batches())
    assert not captured_graphs(model)


def test_data_parallel_wrapper_gets_every_gradient(graphs, tmp_path):
    model = adapted("gpt-oss-mxfp4")
    batch = next(batches())
    graphs(False)
    expected = loss_and_gradients(model, [batch])
    graphs(True)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            found = loss_and_gradients(wrapper, [batch])
            assert_all_close({name.removeprefix("module."): value for name, value in found.items()}, expected)
        del wrapper  # As the group's last owner it would hold the GIL while it waits for a thread that needs it.
    finally:
        torch.distributed.destroy_process_group()
    assert captured_graphs(model)
