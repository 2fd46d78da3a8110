"""A user's program that has Transformers but not this package. Run as `python stand_alone_client.py JOB.json`.

It loads each folder, all in one process, and writes what they compute to the job's `results` file.
"""

import json
import sys
from pathlib import Path

job = json.loads(Path(sys.argv[1]).read_text())
sys.modules.update(dict.fromkeys(job["hidden_packages"]))

import torch  # noqa: E402
import transformers  # noqa: E402

torch.set_num_threads(1)
torch.set_grad_enabled(False)


def logits_of(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits.cpu()


def stock_logits():
    options = {"dtype": torch.float32, "use_kernels": False}
    models = (getattr(transformers, name).from_pretrained(folder, **options) for name, folder in job["stock"].items())
    return [logits_of(model, [20, 30, 40]) for model in models]


results, models = {"stock_before": stock_logits()}, {}
for name, task in job["folders"].items():
    generate = transformers.pipeline(
        "text-generation", task["folder"], trust_remote_code=True, dtype=torch.float32, device=job["device"]
    )
    models[name] = generate.model
    generate.model.generation_config.eos_token_id = None
    answer = generate(task["messages"], max_new_tokens=job["new_tokens"], do_sample=False)
    results[name] = {"text": answer[0]["generated_text"][-1]["content"], "module": type(generate.model).__module__}
    if job["reports_kernels"]:
        results[name]["kernels"] = generate.model.kernel_report()
    if task.get("save_to"):
        generate.save_pretrained(task["save_to"])
# Only now, so that each model has had all the others loaded after it.
for name, model in models.items():
    results[name]["logits"] = logits_of(model, job["folders"][name]["ids"])
results["stock_after"] = stock_logits()
torch.save(results, job["results"])
