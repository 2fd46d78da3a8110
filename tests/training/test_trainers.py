import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedConfig, PreTrainedTokenizerFast
from transformers.trainer_utils import load_sharded_checkpoint
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from tests.cases import assert_close, load_model, random_ids
from tests.tiny import NAMES, WITH_DRAFT_HEAD, WITH_EXPERTS, tiny_model
from tests.training.helpers import (
    arguments,
    assert_same_tensors,
    gradients_of,
    logged_losses,
    pad,
    rows_of,
    trainer_for,
    training_model,
)


def weights_after(model, rows, folder, **options):
    trainer_for(model, rows, folder, **options).train()
    return model.state_dict()


def at_once_and_one_by_one(build, rows, folder):
    return [
        weights_after(build(), rows, folder, per_device_train_batch_size=size, gradient_accumulation_steps=4 // size)
        for size in (4, 1)
    ]


@pytest.mark.parametrize("name", NAMES)
def test_accumulation_is_neutral(name, tmp_path):
    options = {"mtp_loss_coef": 0.3} if name in WITH_DRAFT_HEAD else {}
    assert_same_tensors(*at_once_and_one_by_one(lambda: tiny_model(name, **options), rows_of([12, 3, 7, 9]), tmp_path))


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_balancing_loss_counts_once_an_update(name, tmp_path):
    assert_same_tensors(*at_once_and_one_by_one(lambda: training_model(name), rows_of([9] * 4, [0] * 4), tmp_path))


@pytest.mark.parametrize(
    ("name", "has_adapters"), [*((name, False) for name in NAMES), ("gpt-oss", True), ("mobius", True)]
)
def test_resuming_continues_exactly(name, has_adapters, tmp_path):
    def build():
        torch.manual_seed(0)
        model = training_model(name)
        return get_peft_model(model, model.lora_config()) if has_adapters else model

    rows, options = rows_of([8, 6]), {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-2}
    expected = weights_after(build(), rows, tmp_path, save_strategy="steps", save_steps=1, **options)
    trainer = trainer_for(build(), rows, tmp_path, **options)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_tensors(trainer.model.state_dict(), expected)


@pytest.mark.parametrize("case", ["gpt-oss-mxfp4", "minicpm-longrope"])
def test_a_checkpoint_with_scaled_rope_is_readable_by_the_trainer_and_as_a_model(case, tmp_path):
    model, ids, folder = load_model(case), random_ids(1, 9), tmp_path / "checkpoint-7"
    model.save_pretrained(folder)
    assert PreTrainedConfig.from_json_file(folder / "config.json").hidden_size == model.config.hidden_size
    assert_close(type(model).from_pretrained(folder)(ids).logits, model(ids).logits)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ["mistral3", "mobius", "openpangu-pro"])
@pytest.mark.parametrize("caller", ["model", "peft", "trl"])
def test_idle_parts_do_not_stall_data_parallel_training(process_group, name, caller):
    model, ids, options = tiny_model(name), random_ids(1, 6), {}
    model.activation_checkpointing_enable()
    if caller == "peft":
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    if caller == "trl":
        add_fused_lm_head(model)
        options["fused_lm_head"] = True
    wrapped = torch.nn.parallel.DistributedDataParallel(model.train())
    for _ in range(2):  # The wrapper raises in the second step if a gradient was missing in the first.
        wrapped(input_ids=ids, labels=ids, **options).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_replica_of_data_parallel_trains(name):
    """`Trainer` makes these on several GPUs without a launcher. Their weights are attributes, not parameters."""
    model, ids = training_model(name), random_ids(2, 6)
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules = {key: replicas.get(child) for key, child in module._modules.items()}
        for key, weight in module._parameters.items():
            setattr(replica, key, None if weight is None else weight.view_as(weight))
    expected = gradients_of(model, model(ids, labels=ids).loss)
    assert_same_tensors(gradients_of(model, replicas[model](ids, labels=ids).loss), expected)


def test_a_sharded_checkpoint_is_restored(tmp_path):
    saved, model = tiny_model("minicpm-moe"), tiny_model("minicpm-moe", seed=1)
    saved.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    load_sharded_checkpoint(model, tmp_path, strict=False)
    assert_same_tensors(model.state_dict(), saved.state_dict())


def test_metrics_get_the_logits(tmp_path):
    model, rows = training_model("mobius", mtp_loss_coef=0.3), rows_of([7, 7])
    trainer = trainer_for(model, rows, tmp_path)
    trainer.compute_metrics = lambda result: {"largest": result.predictions.max()}
    largest = trainer.evaluate(rows)["eval_largest"]
    assert largest == pytest.approx(model(pad(rows)["input_ids"]).logits.max().item())


def test_label_smoothing_predicts_the_next_token(tmp_path):
    model, rows = tiny_model("minicpm"), rows_of([9])
    ids = rows[0]["input_ids"]
    expected = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], label_smoothing=0.1)
    trainer = trainer_for(model, rows, tmp_path, label_smoothing_factor=0.1)
    assert trainer.train().training_loss == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_overfits_in_mixed_precision(name):
    model, ids = training_model(name, router_aux_loss_coef=0.01), random_ids(2, 10)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for _ in range(25):
        with torch.autocast("cpu", torch.bfloat16):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(model.eval().generate(ids[:, :2], max_new_tokens=8, do_sample=False), ids)


def sft_trainer(model, rows, folder, peft_config=None, **options):
    vocabulary = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    dataset = Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows])
    settings = arguments(folder, SFTConfig, max_length=16, pad_to_multiple_of=None, **options)
    return SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=peft_config)


@pytest.mark.parametrize("name", NAMES)
def test_packed_sft_makes_the_update_of_a_padded_trainer(name, tmp_path):
    rows = rows_of([9, 4, 6, 11])
    expected = weights_after(tiny_model(name), rows, tmp_path)
    trainer = sft_trainer(tiny_model(name), rows, tmp_path, packing=True, router_aux_loss_coef=0.0)
    trainer.train()
    assert_same_tensors(trainer.model.state_dict(), expected)


@pytest.mark.parametrize("name", ["gpt-oss", "mobius"])
def test_sft_counts_its_balancing_loss_once_an_update(name, tmp_path):
    rows = rows_of([9] * 4, [0] * 4)
    expected = weights_after(training_model(name), rows, tmp_path)
    batching = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    trainer = sft_trainer(tiny_model(name, router_aux_loss_coef=0.5), rows, tmp_path, **batching)
    trainer.train()
    assert_same_tensors(trainer.model.state_dict(), expected)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_sft_trains_expert_adapters(name, tmp_path):
    model, rows = tiny_model(name), rows_of([9, 4])
    before = model(**pad(rows)).loss
    trainer = sft_trainer(model, rows, tmp_path, model.lora_config(), max_steps=2, bf16=True, learning_rate=0.5)
    trainer.train()
    first, second = logged_losses(trainer)
    assert_close(torch.tensor(first), before, 0.1)
    assert second < first
    assert any(parameter.any() for name, parameter in model.named_parameters() if ".experts.lora_B" in name)
