import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from tests.cases import assert_close
from tests.conversion.processes import run_stand_alone
from tests.smollm import SMOLLM, smollm_folder  # noqa: F401
from tests.training.helpers import arguments, logged_losses

TEXTS = ["The ferry leaves pier 3 at 07:40.", "Bicycles travel free."]


def train(source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_kernels=False)
    options = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 2e-3, "pad_to_multiple_of": None}
    trainer = SFTTrainer(
        model,
        arguments(folder, SFTConfig, activation_checkpointing=False, **options),
        train_dataset=Dataset.from_dict({"text": TEXTS}),
        processing_class=transformers.AutoTokenizer.from_pretrained(source),
        peft_config=LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM"),
    )
    torch.manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_A" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    trainer.train()
    return trainer


def test_sft_follows_stock_llama_and_the_result_stands_alone(smollm_folder, tmp_path):  # noqa: F811
    stock, ours = train(SMOLLM, tmp_path), train(smollm_folder, tmp_path)
    assert type(ours.model.get_base_model()).__name__ == "MiniCPMForCausalLM"
    assert logged_losses(ours) == pytest.approx(logged_losses(stock), abs=1e-3)
    assert logged_losses(ours)[-1] < logged_losses(ours)[0] - 0.3

    folder, ids = tmp_path / "merged", ours.train_dataset[0]["input_ids"]
    ours.model.merge_and_unload().save_pretrained(folder)
    ours.processing_class.save_pretrained(folder)
    task = {"folder": folder, "ids": ids, "messages": [{"role": "user", "content": "Hi"}]}
    result = run_stand_alone(tmp_path / "work", {"tuned": task}, hidden=["peft", "trl"], new_tokens=1)["tuned"]
    assert_close(result["logits"], stock.model.eval()(torch.tensor([ids])).logits, 2e-2)
