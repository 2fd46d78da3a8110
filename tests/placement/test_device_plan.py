"""Plans for full-size models on the meta device, for devices that need not exist."""

import collections

import pytest
import torch

import fleetlm
from benchmarks.presets import PRESETS
from fleetlm.modeling.placement.device_plan import describe_placement, parse_devices, plan_devices

STACK = "model.language_model"


def on_meta(preset):
    config = PRESETS[preset]()
    with torch.device("meta"):
        return getattr(fleetlm, config.architectures[0])(config).bfloat16()


@pytest.fixture(scope="module")
def mobius():
    return on_meta("mobius")


def devices_of(model, plan):
    """The device of each parameter, which exactly one entry must give."""
    found = {}
    for name, _ in model.named_parameters():
        (found[name],) = (device for key, device in plan.items() if not key or name.startswith(f"{key}."))
    return found


@pytest.mark.parametrize(
    "devices",
    [
        "0=80GB",
        "0=24GB,cpu=100GB",
        "0=8GB,cpu=40GB",
        "0=40GB,1=40GB",
        "0=24GB,1=24GB,2=24GB,3=24GB",
        "cpu=70GB",
        "0=1GB",
    ],
)
def test_plan_covers_the_model_within_the_limits(mobius, devices):
    limits = parse_devices(devices)
    placed, load = devices_of(mobius, plan_devices(mobius, limits)), collections.Counter()
    for name, parameter in mobius.named_parameters():
        load[placed[name]] += parameter.nbytes
    assert all(size <= limits[device] for device, size in load.items() if device != "disk")
    for bank in range(4):
        assert len({device for name, device in placed.items() if f"meta_mlp.{bank}.experts" in name}) == 1


@pytest.mark.parametrize(("gpus", "size", "homes"), [(2, "40GB", [0, 0, 1, 1]), (4, "24GB", [0, 1, 2, 3])])
def test_layers_sit_with_their_bank(mobius, gpus, size, homes):
    plan = plan_devices(mobius, dict.fromkeys(range(gpus), size))
    assert [plan[f"{STACK}.meta_mlp.{bank}"] for bank in range(4)] == homes
    assert [plan[f"{STACK}.layers.{layer}"] for layer in range(40)] == homes * 10


def test_banks_are_offloaded_last(mobius):
    plan = plan_devices(mobius, {"cpu": "66GB"})
    assert [plan[f"{STACK}.meta_mlp.{bank}"] for bank in range(4)] == ["cpu"] * 4
    assert plan[f"{STACK}.layers.39"] == "disk"


def test_one_small_gpu_keeps_a_bank_and_all_that_a_token_needs_besides(mobius):
    placed = devices_of(mobius, plan_devices(mobius, {0: "22GB", "cpu": "100GB"}))
    offloaded = {
        name for name, device in placed.items() if device != 0 and not name.startswith(("mtp", "model.visual"))
    }
    parts = ("gate_up_proj", "down_proj")
    assert offloaded == {f"{STACK}.meta_mlp.{bank}.experts.{part}" for bank in (1, 2, 3) for part in parts}


@pytest.mark.parametrize(("size", "banks"), [("18GB", 1), ("34GB", 2), ("67GB", 4)])
def test_layers_leave_the_gpu_before_a_bank_does(mobius, size, banks):
    plan = plan_devices(mobius, {0: size, "cpu": "100GB"})
    assert [plan.get(f"{STACK}.meta_mlp.{bank}") for bank in range(4)] == [0] * banks + [None] * (4 - banks)
    assert plan[f"{STACK}.layers.39"] == "cpu"


def test_a_gpu_too_small_for_a_bank_keeps_all_else_that_a_token_needs(mobius):
    placed = devices_of(mobius, plan_devices(mobius, {0: "6GB", "cpu": "100GB"}))
    offloaded = {name for name, device in placed.items() if device != 0}
    assert all(".experts." in name or name.startswith(("mtp", "model.visual")) for name in offloaded)


def test_description(mobius):
    lines = describe_placement(mobius, parse_devices("0=22GB, cpu=100GiB"))
    assert lines[0].startswith("GPU 0: 2")
    host = next(index for index, line in enumerate(lines) if line.startswith("cpu: "))
    assert f"  {STACK}.layers.0-39" in lines[:host]
    assert f"  {STACK}.meta_mlp.1-3.experts" in lines[host:]


def test_description_of_a_model_without_banks():
    model = on_meta("openpangu-embedded-7b")
    size = sum(parameter.nbytes for parameter in model.parameters()) / 1e9
    assert describe_placement(model, {0: "80GB"}) == [f"GPU 0: {size:.2f} GB", "  the whole model"]
    labels = [line.split(":")[0] for line in describe_placement(model, {0: "6GB", 1: "6GB"}) if line[0] != " "]
    assert labels == ["GPU 0", "GPU 1", "disk"]


@pytest.mark.parametrize("text", ["", "24GB", "0=24", "gpu=24GB", "0=-1GB", "0=1GB,0=2GB"])
def test_bad_devices(text):
    with pytest.raises(ValueError, match=r"not a device|twice"):
        parse_devices(text)
