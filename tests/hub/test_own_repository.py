"""This package's kernels as a repository, loaded by `kernels` and used in Transformers' own models."""

import kernels
import pytest
import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fleetlm.hub_kernels.hub.repository import build_kernel_repository
from tests.cases import assert_close, load_expected, load_model, random_ids

SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    build_kernel_repository(folder)
    return folder


@pytest.fixture
def kernel(repository, monkeypatch):
    kernel = kernels.get_local_kernel(repository)
    monkeypatch.setitem(type(ALL_EXPERTS_FUNCTIONS)._global_mapping, "fleetlm", kernel.experts_forward)
    return kernel


def stock_model(model_type, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, initializer_range=0.2, **fields)
    model = getattr(transformers, f"{type(config).__name__.removesuffix('Config')}ForCausalLM")(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    model.set_experts_implementation("eager")
    return model


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("model_type", "fields"), [("mixtral", {}), ("mixtral", {"hidden_act": "gelu"}), ("gpt_oss", {})]
)
def test_triton_experts_in_a_stock_model(kernel, kernel_device, model_type, fields, tokens, no_grad):
    model, ids = stock_model(model_type, **fields).to(kernel_device), random_ids(1, tokens, device=kernel_device)
    expected = model(ids).logits
    model.set_experts_implementation("fleetlm")
    with kernel.hub_kernels_backend.recorded_choices() as choices:
        assert_close(model(ids).logits, expected)
    assert choices["experts"] == "triton"


def test_gradients_in_a_stock_model(kernel):
    model, ids, found = stock_model("gpt_oss"), random_ids(1, 9), []
    for name in ("eager", "fleetlm"):
        model.set_experts_implementation(name)
        found.append(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())))
    assert_close(*found)


def test_unknown_activation_is_refused(kernel):
    model = stock_model("mixtral", hidden_act="gelu_new")
    model.set_experts_implementation("fleetlm")
    with pytest.raises(ValueError, match="activation of MixtralExperts"):
        model(random_ids(1, 3))


def test_layer_through_a_kernel_config(hub, kernel, repository, no_grad, monkeypatch):
    monkeypatch.setattr(transformers.utils.kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES", ["cpu"])
    hub.repositories["kernels-community/fleetlm-kernels"] = repository, 1
    kernel_config = transformers.KernelConfig({"Experts": "kernels-community/fleetlm-kernels:Experts"})
    model = load_model("minicpm-moe", kernel_config=kernel_config)
    inputs, expected = load_expected("minicpm-moe")
    with kernel.hub_kernels_backend.recorded_choices() as choices:
        assert_close(model(**inputs).logits, expected["logits"], 1e-3)
    assert "experts" in choices


def test_fetched_from_the_hub_only_when_trusted(hub, repository):
    hub.repositories["someone/fleetlm-kernels"] = repository, 1
    with pytest.raises(ValueError, match="trusted publisher"):
        kernels.get_kernel("someone/fleetlm-kernels", version=1)
    fetched = kernels.get_kernel("someone/fleetlm-kernels", version=1, trust_remote_code=["someone/fleetlm-kernels"])
    x = torch.tensor([[3.0, 4.0]])
    assert_close(fetched.rms_norm(x, fetched.Norm(torch.ones(2), 0.0)), x / 12.5**0.5)


def test_changed_file_fails_the_digest(tmp_path):
    build_kernel_repository(tmp_path / "kernels")
    for path in tmp_path.glob("kernels/build/*/layers.py"):
        path.write_text("")
    with pytest.raises(RuntimeError, match="do not match the digest"):
        kernels.get_local_kernel(tmp_path / "kernels")


def test_occupied_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        build_kernel_repository(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
