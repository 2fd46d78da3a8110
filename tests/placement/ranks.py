"""Started by `torchrun` with two processes: `ranks.py FOLDER [CHECK...]`.

Runs the checks on the checkpoints in FOLDER, and writes what went wrong in each, or null, to `rank<N>.json`.
"""

import datetime
import json
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import fleetlm
from fleetlm.modeling.placement.processes import check_layout
from tests.cases import assert_close, random_ids
from tests.tiny import NAMES, WITH_EXPERTS, WRAPPERS, tiny_class

# Checkpoints, as a tiny model's name and its overrides.
MODELS = {name: (name, {}) for name in NAMES} | {
    "odd-vocabulary": ("minicpm", {"vocab_size": 257}),
    "one-key-head": ("gpt-oss", {"num_key_value_heads": 1, "quantization_config": ...}),
}
LAYOUTS = {
    "tp": {"tp_size": 2},
    "tp+ep": {"tp_size": 2, "ep_size": 2},
    "fsdp": {"fsdp_size": 2},
    "fsdp+ep": {"fsdp_size": 2, "ep_size": 2},
    "ep-all-reduce": {"tp_size": 2, "ep_size": 2, "tp_plan": {}, "ep_implementation": "all_reduce"},
}


def load(folder, name, dtype=torch.float32, **layout):
    options = {"distributed_config": DistributedConfig(**layout)} if layout else {}
    return tiny_class(MODELS[name][0]).from_pretrained(folder / name, dtype=dtype, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(model, single):
    for (name, parameter), expected in zip(model.named_parameters(), single.parameters(), strict=True):
        if expected.grad is not None:
            torch.testing.assert_close(whole(parameter.grad), expected.grad, atol=1e-5, rtol=1e-3, msg=name)
        else:
            assert parameter.grad is None or not whole(parameter.grad).any(), name


def assert_same_generation(model, single, **options):
    ids, mask = random_ids(2, 10), torch.ones(2, 10, dtype=torch.long)
    mask[0, :3] = 0
    expected = single.eval().generate(ids, attention_mask=mask, max_new_tokens=3)
    assert torch.equal(model.eval().generate(ids, attention_mask=mask, max_new_tokens=3, **options), expected)


def sharded(folder, name, layout):
    """Logits, gradients accumulated over two passes, greedy tokens, and a save."""
    model, single = load(folder, name, **LAYOUTS[layout]).train(), load(folder, name).train()
    shares = sum(p.to_local().numel() if isinstance(p, DTensor) else p.numel() for p in model.parameters())
    assert shares < 0.95 * sum(parameter.numel() for parameter in single.parameters())
    rows = slice(dist.get_rank(), dist.get_rank() + 1) if "fsdp" in layout else slice(None)
    for seed in range(2):
        ids = random_ids(2, 17, seed)
        expected = single(ids, labels=ids)
        expected.loss.backward()
        if seed == 0:
            with torch.no_grad():
                assert_close(model(ids[rows]).logits, single(ids[rows]).logits)
        model(ids[rows], labels=ids[rows]).loss.backward()
    assert_same_gradients(model, single)
    assert_same_generation(model, single)

    model.save_pretrained(folder / f"{name}-{layout}")
    reloaded = type(single).from_pretrained(folder / f"{name}-{layout}").state_dict()
    assert all(torch.equal(reloaded[key], tensor) for key, tensor in single.state_dict().items())


def pipeline(folder, name):
    model, single, ids = load(folder, name, pp_size=2), load(folder, name), random_ids(2, 17)
    assert model.num_parameters() < single.num_parameters()
    assert_close(model(ids).logits, single(ids).logits)
    assert_same_generation(model, single)
    assert_same_generation(model, single, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="for inference"):
        model(ids, labels=ids)
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(folder / "stage")


def disjoint_experts(folder, name, wrapper):
    """Each process sends its tokens to two experts of its own, or under expert parallelism all to the first two."""
    model = load(folder, name, **LAYOUTS.get(wrapper, {})).train()
    first = 2 * dist.get_rank() if wrapper == "ddp" else 0
    for module in model.modules():
        if hasattr(module, "routing"):
            chosen = torch.isin(torch.arange(len(module.weight)), torch.tensor([first, first + 1]))
            module.register_forward_hook(lambda module, args, logits, chosen=chosen: logits - 100 * ~chosen)
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else model
    for step in range(3):
        model.zero_grad()
        ids = random_ids(1, 9, seed=2 * step + dist.get_rank())
        wrapped(ids, labels=ids).loss.backward()
        needed = model if wrapper == "ddp" else model.text_stack.layers[: model.text_stack.depth]
        assert all(parameter.grad is not None for parameter in needed.parameters() if parameter.requires_grad)


def data_parallel(folder, name):
    model, single, ids = load(folder, name).train(), load(folder, name).train(), random_ids(2, 9)
    own = ids[dist.get_rank(), None]
    wrapped = DistributedDataParallel(model)
    wrapped(own, labels=own).loss.backward()
    single(ids, labels=ids).loss.backward()
    assert_same_gradients(model, single)


def balancing_loss_counts_once(folder):
    """Each process has half of the update's identical rows, and scales its loss as `Trainer` does."""
    ids = random_ids(1, 9).expand(4, -1)
    for name in WITH_EXPERTS:
        model, single = load(folder, name).train(), load(folder, name).train()
        for config in (model.text_stack.config, single.text_stack.config):
            config.output_router_logits, config.router_aux_loss_coef = True, 0.5
        wrapped = DistributedDataParallel(model)
        (2 * wrapped(ids[:2], labels=ids[:2], num_items_in_batch=32).loss).backward()
        single(ids, labels=ids).loss.backward()
        assert_same_gradients(model, single)


def sampling_agrees(folder):
    model = load(folder, "minicpm", tp_size=2)
    torch.manual_seed(dist.get_rank())
    draws = [model.generate(random_ids(1, 4), max_new_tokens=8, do_sample=True, temperature=5.0) for _ in range(2)]
    gathered = [torch.empty_like(draws[0]) for _ in range(2)]
    dist.all_gather(gathered, draws[0])
    assert torch.equal(*gathered)
    assert not torch.equal(*draws)


def drafts_under_tensor_parallelism(folder):
    for name in ("mobius", "openpangu-ultra"):
        assert_same_generation(load(folder, name, **LAYOUTS["tp+ep"]), load(folder, name), use_mtp=True)


def half_precision_fsdp(folder):
    """The router's bias stays in float32 beside bfloat16 weights, and banks are arguments that FSDP may cast."""
    ids = random_ids(1, 9)
    for name, dtype, mixed in (("openpangu-pro", torch.bfloat16, False), ("mobius", torch.float32, True)):
        model = load(folder, name, dtype, fsdp_size=2, fsdp_mixed_precision=mixed).train()
        loss = model(ids, labels=ids).loss
        loss.backward()
        assert_close(loss.float(), load(folder, name)(ids, labels=ids).loss, 0.1)


def wrapped_as_accelerate_does(folder):
    """Its FSDP makes a unit of each class in `_no_split_modules`."""
    for name in ("mobius", "openpangu-ultra"):
        model, single, ids = load(folder, name).train(), load(folder, name).train(), random_ids(2, 9)
        for module in reversed(list(model.modules())):
            if type(module).__name__ in model._no_split_modules or module is model:
                fully_shard(module)
        for candidate in (model, single):
            candidate(ids, labels=ids).loss.backward()
        assert_same_gradients(model, single)


def checkpoint_in_shards(folder):
    model, ids = load(folder, "openpangu-ultra", **LAYOUTS["fsdp+ep"]), random_ids(1, 9)
    model.save_pretrained(folder / "shards", distributed_checkpoint=True)
    dist.barrier()
    reloaded = type(load(folder, "openpangu-ultra")).from_pretrained(folder / "shards")
    assert_close(reloaded(ids).logits, load(folder, "openpangu-ultra")(ids).logits)


def continuous_batching(folder):
    model, single = load(folder, "gpt-oss", **LAYOUTS["tp+ep"]), load(folder, "gpt-oss")
    ids, batching = (
        random_ids(2, 11),
        transformers.ContinuousBatchingConfig(num_blocks=32, page_size=4, max_batch_tokens=16),
    )
    outputs = model.generate_batch(ids.tolist(), transformers.GenerationConfig(max_new_tokens=3), batching)
    expected = single.generate(ids, max_new_tokens=3)[:, 11:].tolist()
    assert [output.generated_tokens for output in outputs.values()] == expected


def classifier(folder):
    def build(**options):
        torch.manual_seed(0)
        return fleetlm.MiniCPMForSequenceClassification.from_pretrained(folder / "minicpm", **options)

    ids = random_ids(2, 9)
    assert_close(build(distributed_config=DistributedConfig(tp_size=2))(ids).logits, build()(ids).logits)


def refusals(folder):
    for name in WRAPPERS:
        with pytest.raises(ValueError, match="cannot run as a pipeline"):
            load(folder, name, pp_size=2)
    with pytest.raises(ValueError, match="cannot go with `tp_size`"):
        check_layout(load(folder, "minicpm"), DistributedConfig(tp_size=2, pp_size=2))  # Loading needs four processes.
    with pytest.raises(ValueError, match="`use_mtp`"):
        load(folder, "openpangu-pro", pp_size=2).generate(random_ids(1, 4), max_new_tokens=2, use_mtp=True)
    with pytest.raises(ValueError, match="has no experts"):
        load(folder, "minicpm", tp_size=2, ep_size=2)
    for options, reason in (({"num_experts": 3}, "does not divide the 3"), ({"use_kernels": True}, "`use_kernels`")):
        with pytest.raises(ValueError, match=reason):
            layout = DistributedConfig(tp_size=2, ep_size=2)
            tiny_class("minicpm").from_pretrained(folder / "minicpm-moe", distributed_config=layout, **options)


CHECKS = {}
for _name, (_kind, _) in MODELS.items():
    _layouts = ["tp+ep" if _kind in WITH_EXPERTS else "tp"] + ["fsdp"] * (_name in NAMES)
    _layouts += ["fsdp+ep"] * (_name in WITH_EXPERTS) + ["tp", "ep-all-reduce"] * (_name == "minicpm-moe")
    CHECKS |= {f"{_name} {layout}": partial(sharded, name=_name, layout=layout) for layout in _layouts}
CHECKS |= {f"{name} ddp": partial(data_parallel, name=name) for name in NAMES}
CHECKS |= {f"{name} pp": partial(pipeline, name=name) for name in NAMES if name not in WRAPPERS}
for _wrapper in ("ddp", "fsdp+ep"):
    CHECKS |= {
        f"{name} idle {_wrapper}": partial(disjoint_experts, name=name, wrapper=_wrapper) for name in WITH_EXPERTS
    }
for _check in (
    balancing_loss_counts_once,
    sampling_agrees,
    drafts_under_tensor_parallelism,
    half_precision_fsdp,
    wrapped_as_accelerate_does,
    checkpoint_in_shards,
    continuous_batching,
    classifier,
    refusals,
):
    CHECKS[_check.__name__] = _check


def main(folder, names):
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    results = {}
    for name in names or CHECKS:
        try:
            CHECKS[name](folder)
            results[name] = None
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
        (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
