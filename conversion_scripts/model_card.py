"""The README.md of a converted folder."""

import json

from .checkpoint import Checkpoint

CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- fleetlm
---

# {family} ({architecture})

Converted by `fleetlm convert` from this checkpoint in the {layout} layout:

    {source}

The weights are stored as {formats}. The folder holds the model's code, so it loads without fleetlm:

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder", trust_remote_code=True)
print(generate("Hello", max_new_tokens=32)[0]["generated_text"])
```

The weights and the tokenizer remain under their source's licence. Its licence files and its model card
(`SOURCE_README.md`) are kept here if it had any. The Python files are under Apache-2.0.
"""


def model_card(checkpoint: Checkpoint, formats: str) -> str:
    # Quoted on one line of a code block, a folder's name cannot become markup.
    source = json.dumps(checkpoint.source.name.encode(errors="replace").decode(), ensure_ascii=False)
    names = {"family": checkpoint.family, "architecture": type(checkpoint.blueprint.model).__name__}
    return CARD.format(**names, layout=checkpoint.layout.name, source=source, formats=formats)
