"""lm-evaluation-harness scores a converted SmolLM2 as it scores the stock one, on local tasks of all three kinds."""

import datasets
import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.smollm import SMOLLM, smollm_folder  # noqa: F401

FACTS = [
    {"start": "The capital of France is", "choices": ["Rome", "Paris"], "answer": 1},
    {"start": "Two, four, six,", "choices": ["eight", "a green bicycle"], "answer": 0},
    {"start": "The opposite of hot is", "choices": ["wet", "cold"], "answer": 1},
]


def tasks():
    def task(kind, metric, **fields):
        facts = datasets.DatasetDict(test=datasets.Dataset.from_list(FACTS))
        common = {"task": kind, "output_type": kind, "custom_dataset": lambda **_: facts, "test_split": "test"}
        return common | {"doc_to_text": "start", "metric_list": [{"metric": metric}]} | fields

    settings = {"until": [".", ","], "max_gen_toks": 3, "do_sample": False}
    return [
        task("multiple_choice", "acc", doc_to_choice="choices", doc_to_target="answer"),
        task("loglikelihood_rolling", "bits_per_byte", doc_to_target="start"),
        task("generate_until", "exact_match", doc_to_target=" {{choices[answer]}}", generation_kwargs=settings),
    ]


def evaluate(source, **options):
    model = HFLM(str(source), dtype="float32", device="cpu", batch_size=3, **options)
    manager = TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate(model, tasks=tasks(), task_manager=manager, bootstrap_iters=0)
    answers = {name: [row["filtered_resps"] for row in rows] for name, rows in report["samples"].items()}
    return type(model.model).__module__, report["results"], answers


@pytest.mark.usefixtures("without_the_package")
def test_scores_equal_the_stock_models(smollm_folder):  # noqa: F811
    stock_module, stock_scores, stock_answers = evaluate(SMOLLM, use_kernels=False)
    module, scores, answers = evaluate(smollm_folder, trust_remote_code=True)
    assert stock_module.startswith("transformers.models.llama") and module.startswith("transformers_modules.")
    for task, metrics in stock_scores.items():
        assert scores[task] == pytest.approx(metrics, abs=1e-4)
    for ours, stock in zip(answers["multiple_choice"], stock_answers["multiple_choice"], strict=True):
        assert [score for score, _ in ours] == pytest.approx([score for score, _ in stock], abs=1e-3)
    assert answers["generate_until"] == stock_answers["generate_until"]
    assert scores["multiple_choice"]["acc,none"] == 1 and answers["generate_until"][0] == [" Paris"]
