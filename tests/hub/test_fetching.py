"""Fetching through the real `kernels` loader, from a Hub on loopback."""

import pytest
from huggingface_hub import constants

from fleetlm.hub_kernels.hub import attention
from tests.cases import ARCHITECTURES, assert_close, load_expected, load_model
from tests.hub.stand_ins import SOURCES, write_repository

pytestmark = pytest.mark.usefixtures("no_grad")

FLASH = "kernels-community/flash-attn3"


def publish(hub, folder, version=2):
    hub.repositories[FLASH] = write_repository(folder / "repository", SOURCES[FLASH]), version


def load_and_check():
    attention._fetch.cache_clear()  # as in a new process
    model = load_model("minicpm-dense", attn_implementation=FLASH)
    inputs, expected = load_expected("minicpm-dense")
    assert_close(model(**inputs).logits, expected["logits"], 1e-3)
    assert model.kernel_report()["attention"] == FLASH


def test_default_load_asks_the_hub_nothing(hub):
    for case in ARCHITECTURES:
        load_model(case)(**load_expected(case)[0])
    assert hub.requests == []


def test_fetched_once_then_cached_then_offline(hub, tmp_path, monkeypatch):
    publish(hub, tmp_path)
    load_and_check()
    assert any(path.endswith("__init__.py") for path in hub.requests)

    hub.requests.clear()
    load_and_check()
    assert hub.requests and not any(path.endswith("__init__.py") for path in hub.requests)

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load_and_check()
    assert hub.requests == []


def test_offline_without_a_cached_copy(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=f"{FLASH}.*not available in the local cache"):
        load_and_check()


def test_missing_repository():
    with pytest.raises(OSError, match=FLASH):
        load_and_check()


def test_other_versions_are_not_taken(hub, tmp_path):
    publish(hub, tmp_path, version=3)
    with pytest.raises(ValueError, match="Version 2 not found"):
        load_and_check()


def test_untrusted_publisher(hub, tmp_path):
    publish(hub, tmp_path)
    hub.trusted.clear()
    with pytest.raises(ValueError, match="not from a trusted publisher"):
        load_and_check()
    assert not any(FLASH in path for path in hub.requests)


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        ("gpt-oss-bf16", {"attn_implementation": FLASH}, f"{FLASH} does not support .* attention sinks"),
        ("openpangu-pro", {"attn_implementation": "flash_attention_3"}, "vllm-flash-attn3 does not .* sink keys"),
        ("minicpm-dense", {"attn_implementation": FLASH, "attention_dropout": 0.1}, "dropout"),
        ("minicpm-dense", {"attn_implementation": "flash_attention_4", "head_dim": 256}, "attn4 .* head size of 256"),
        ("minicpm-dense", {"attn_implementation": "someone/attention"}, f"allowed values .* {FLASH}"),
        ("gpt-oss-bf16", {"experts_implementation": "sonicmoe"}, "sonic-moe.* clamped_swiglu activation"),
        ("gpt-oss-mxfp4", {"experts_implementation": "deepgemm"}, "deep-gemm.* mxfp4 weights"),
        ("minicpm-moe", {"experts_implementation": "sonic"}, "allowed values .* sonicmoe"),
    ],
)
def test_unfit_kernel_is_refused_before_fetching(hub, case, options, reason):
    with pytest.raises(ValueError, match=reason):
        load_model(case, **options)
    assert hub.requests == []
