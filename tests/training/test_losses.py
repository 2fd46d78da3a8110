import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32, send_to_device
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import fleetlm
from tests.cases import REFERENCE, assert_close, load_expected, load_model, random_ids
from tests.tiny import NAMES, WITH_DRAFT_HEAD, WITH_EXPERTS, randomize, tiny_config, tiny_model
from tests.training.helpers import assert_same_tensors, gradients_of, pad, rows_of, training_model


def plain_loss(logits, labels, shift=1, reduction="mean"):
    return F.cross_entropy(logits[:, :-shift].flatten(0, 1), labels[:, shift:].flatten(), reduction=reduction)


@pytest.mark.parametrize("case", ["gpt-oss-bf16", "mistral3-image"])
def test_gradients_match_stock(case):
    inputs, _ = load_expected(case)
    inputs["labels"] = inputs["input_ids"].clone()
    inputs["labels"][:, :3] = -100
    auto_class = AutoModelForImageTextToText
    if case.startswith("gpt-oss"):
        auto_class, inputs["output_router_logits"] = AutoModelForCausalLM, True
    stock = auto_class.from_pretrained(REFERENCE / case, dtype=torch.float32, use_kernels=False).train()
    assert type(stock).__module__.startswith("transformers.")
    ours = load_model(case).train()
    expected, actual = stock(**inputs).loss, ours(**inputs).loss
    assert_close(actual, expected)
    assert_same_tensors(gradients_of(ours, actual), gradients_of(stock, expected))


@pytest.mark.parametrize("name", NAMES)
def test_chunked_loss_and_late_logits_equal_the_plain_ones(name):
    model, batch = tiny_model(name).train(), pad(rows_of([13, 6]))
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected = gradients_of(model, plain_loss(logits, batch["labels"]))
    assert_same_tensors(gradients_of(model, model(**batch).loss), expected)
    assert_same_tensors(gradients_of(model, plain_loss(model(**batch).logits, batch["labels"])), expected)
    assert_close(model.eval()(**batch).loss, plain_loss(logits, batch["labels"]))


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_training_never_holds_all_logits():
    model, ids = tiny_model("minicpm", vocab_size=2048).train(), random_ids(32, 32)
    with LargestTensor() as largest, torch.autocast("cpu", torch.bfloat16):
        outputs = send_to_device(convert_to_fp32(model(ids, labels=ids)), "cpu")
        outputs[0].backward()
    assert largest.values <= ids.numel() * 2048 / 4
    assert (outputs.logits.shape, outputs.logits.dtype) == ((32, 32, 2048), torch.float32)


def test_logits_read_after_the_update_are_those_of_the_forward():
    model, ids = tiny_model("minicpm").train(), random_ids(2, 9)
    expected = model(ids).logits
    readers = [lambda o: o.logits, lambda o: o["logits"], lambda o: o[1], lambda o: o[:2][1], lambda o: o.get("logits")]
    outputs = [model(ids, labels=ids) for _ in readers]
    assert_close(model(ids, labels=ids, return_dict=False)[1], expected)
    outputs[0].loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    for read, output in zip(readers, outputs, strict=True):
        assert_close(read(output), expected)


def test_a_hooked_head_and_a_users_loss_function_are_called():
    model, ids = tiny_model("minicpm").train(), random_ids(2, 9)
    logits = model(ids).logits
    with model.lm_head.register_forward_hook(lambda module, inputs, output: 2 * output):
        assert_close(model(ids, labels=ids).loss, plain_loss(2 * logits, ids))
    model.loss_function = lambda logits, labels, **options: logits.square().mean()
    assert_close(model(ids, labels=ids).loss, logits.square().mean())


def test_label_options():
    model, ids = tiny_model("minicpm").train(), random_ids(2, 9)
    expected = plain_loss(model(ids).logits, ids)
    assert_close(model(ids, labels=ids, shift_labels=F.pad(ids[:, 1:], (0, 1), value=-100)).loss, expected)
    assert_close(model(ids, labels=ids.index_fill(1, torch.tensor(0), -1).int(), ignore_index=-1).loss, expected)
    outputs = model(ids, labels=ids, logits_to_keep=1)
    assert_close(outputs.loss, expected)
    assert outputs.logits.shape == (2, 1, 256)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[3, 256, 4]], "holds 256.*0 to 255"),
        ([[3, -1, 4]], "holds -1"),
        ([[3, 4]], "shape"),
        ([[1.0] * 3], "integers"),
    ],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=f"`labels` .*{message}"):
        tiny_model("minicpm")(random_ids(1, 3), labels=torch.tensor(labels))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("counted", [None, torch.tensor(0)])
def test_a_batch_without_labels_gives_zero_gradients(name, counted):
    model = training_model(name, **{"mtp_loss_coef": 0.3} if name in WITH_DRAFT_HEAD else {})
    ids = random_ids(2, 5)
    loss = model(ids, labels=torch.full_like(ids, -100), num_items_in_batch=counted).loss
    gradients = gradients_of(model, loss)
    assert loss == 0 and gradients
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("name", NAMES)
def test_packed_samples_train_as_they_do_alone(name):
    model = tiny_model(name, **{"mtp_loss_coef": 0.3} if name in WITH_DRAFT_HEAD else {}).train()
    samples = [random_ids(1, 11), random_ids(1, 6, seed=1)]
    expected = gradients_of(model, *(model(ids, labels=ids, num_items_in_batch=15).loss for ids in samples))
    ids, positions = torch.cat(samples, 1), torch.cat([torch.arange(11), torch.arange(6)])[None]
    for packing in ({"position_ids": positions}, {"cu_seq_lens_q": torch.tensor([0, 11, 17, 17])}):
        assert_same_tensors(gradients_of(model, model(ids, labels=ids, **packing).loss), expected)


@pytest.mark.parametrize("name", NAMES)
def test_checkpointing_keeps_gradients(name):
    model = training_model(name, **{"mtp_loss_coef": 0.3} if name in WITH_DRAFT_HEAD else {})
    batch = pad(rows_of([12, 7]))
    expected = gradients_of(model, model(**batch).loss)
    for reentrant in (False, True):
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        assert_same_tensors(gradients_of(model, model(**batch).loss), expected)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_balancing_loss_leaves_out_padding(name):
    model, batch = training_model(name), pad(rows_of([12, 5]))
    outputs = model(**batch)
    logits = tuple(layer[batch["attention_mask"].flatten().bool()] for layer in outputs.router_logits)
    if name.startswith("openpangu"):
        logits = tuple((layer.sigmoid() / layer.sigmoid().sum(-1, keepdim=True)).log() for layer in logits)
    expected = load_balancing_loss_func(logits, logits[0].shape[-1], 2)
    assert_close(outputs.aux_loss, expected)
    assert_close(outputs.loss, plain_loss(outputs.logits, batch["labels"]) + 0.5 * expected)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_config_with_router_logits_generates_a_padded_batch(name):
    ids, mask = random_ids(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    results = [
        model.eval().generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False)
        for model in (training_model(name), tiny_model(name))
    ]
    assert torch.equal(*results)


@pytest.mark.parametrize("case", ["mobius-mtp", "openpangu-ultra", "openpangu-pro"])
def test_draft_loss_scores_the_published_draft_logits(case):
    _, expected = load_expected(case)
    model, ids = load_model(case, mtp_loss_coef=0.25).train(), expected["input_ids"]
    outputs = model(ids, labels=ids)
    drafts = plain_loss(expected["mtp_logits"], ids[:, 1:], reduction="sum") / ids[:, 1:].numel()
    assert_close(outputs.loss, plain_loss(expected["logits"], ids) + 0.25 * drafts, 1e-3)
    outputs.loss.backward()
    assert all(p.grad is not None for p in model.draft_block.parameters() if p.requires_grad)


def classifier(name, **fields):
    config = tiny_config(name)
    config.update(fields)
    return randomize(getattr(fleetlm, config.auto_classes["AutoModelForSequenceClassification"])(config))


@pytest.mark.parametrize("name", NAMES)
def test_classifier_scores_the_last_real_token_and_accumulates(name):
    model, rows, labels = classifier(name, num_labels=3), rows_of([9, 4, 6]), torch.tensor([2, 0, -100])
    alone = torch.cat([model(row["input_ids"][None]).logits for row in rows])
    expected = gradients_of(model, F.cross_entropy(alone, labels))
    assert_same_tensors(gradients_of(model, model(**pad(rows) | {"labels": labels}).loss), expected)
    parts = zip(rows, labels[:, None], strict=True)
    losses = (model(row["input_ids"][None], labels=label, num_items_in_batch=2).loss for row, label in parts)
    assert_same_tensors(gradients_of(model, *losses), expected)


def test_classifier_problem_types():
    ids, values = random_ids(2, 5), torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    outputs = classifier("minicpm", num_labels=1)(ids, labels=values[:, 0])
    assert_close(outputs.loss, F.mse_loss(outputs.logits[:, 0], values[:, 0]))
    outputs = classifier("minicpm", num_labels=2)(ids, labels=values)
    assert_close(outputs.loss, F.binary_cross_entropy_with_logits(outputs.logits, values))
    with pytest.raises(ValueError, match="`labels` holds 2, but the classifier has the ids 0 to 1"):
        classifier("minicpm", num_labels=2)(ids, labels=torch.tensor([0, 2]))


@pytest.mark.parametrize(
    ("coefficient", "balances", "warns"), [(0.9, True, True), (0.9, False, False), (0.01, True, False)]
)
def test_a_heavy_balancing_loss_is_reported(coefficient, balances, warns, warnings_logged):
    stack = tiny_model("minicpm-moe", router_aux_loss_coef=coefficient).train().model  # all that TRL calls
    stack(random_ids(1, 5), output_router_logits=balances)
    assert any("router_aux_loss_coef" in message for message in warnings_logged) == warns
