import torch
from transformers import Trainer, TrainingArguments

from tests.cases import random_ids
from tests.tiny import WITH_EXPERTS, tiny_model


def training_model(name, **overrides):
    """With router logits on, and a balancing loss large enough to notice."""
    if name in WITH_EXPERTS:
        overrides = {"output_router_logits": True, "router_aux_loss_coef": 0.5} | overrides
    return tiny_model(name, **overrides).train()


def gradients_of(model, *losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_same_tensors(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(
            actual[name], expected[name], atol=tolerance, rtol=1e-4, msg=lambda m, n=name: f"{n}: {m}"
        )


def rows_of(lengths, seeds=None):
    ids = [random_ids(1, length, seed)[0] for length, seed in zip(lengths, seeds or range(len(lengths)), strict=True)]
    return [{"input_ids": row, "labels": row} for row in ids]


def pad(rows):
    def padded(tensors, value):
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    ids = padded([row["input_ids"] for row in rows], 0)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": padded([row["labels"] for row in rows], -100),
    }


def arguments(folder, kind=TrainingArguments, **options):
    defaults = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1, "max_grad_norm": 0, "save_strategy": "no"}
    defaults |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    return kind(output_dir=str(folder), **defaults | options)


def trainer_for(model, rows, folder, **options):
    return Trainer(model, arguments(folder, **options), data_collator=pad, train_dataset=rows)


def logged_losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
