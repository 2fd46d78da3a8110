"""Five model families as ordinary Transformers models.

Importing this registers Mobius, MiniCPM and openPangu with Transformers' Auto classes.
"""

from typing import Any

import transformers

from .configuration.gpt_oss import GptOssConfig
from .configuration.minicpm import MiniCPMConfig
from .configuration.mistral3 import Mistral3Config, Mistral3TextConfig
from .configuration.mobius import InternS2MobiusConfig, InternS2MobiusTextConfig, InternS2MobiusVisionConfig
from .configuration.openpangu import PanguEmbeddedConfig, PanguProMoEConfig, PanguUltraMoEConfig
from .modeling.gpt_oss import GptOssForCausalLM, GptOssForSequenceClassification, GptOssModel
from .modeling.minicpm import MiniCPMForCausalLM, MiniCPMForSequenceClassification, MiniCPMModel
from .modeling.mistral3 import Mistral3ForConditionalGeneration, Mistral3ForSequenceClassification, Mistral3Model
from .modeling.mobius.model import (
    InternS2MobiusForCausalLM,
    InternS2MobiusForConditionalGeneration,
    InternS2MobiusForSequenceClassification,
    InternS2MobiusModel,
)
from .modeling.openpangu.embedded import (
    PanguEmbeddedForCausalLM,
    PanguEmbeddedForSequenceClassification,
    PanguEmbeddedModel,
)
from .modeling.openpangu.pro import PanguProMoEV2ForCausalLM, PanguProMoEV2ForSequenceClassification, PanguProMoEV2Model
from .modeling.openpangu.ultra import (
    PanguUltraMoEForCausalLM,
    PanguUltraMoEForSequenceClassification,
    PanguUltraMoEModel,
)

__all__ = [
    "GptOssConfig",
    "GptOssForCausalLM",
    "GptOssForSequenceClassification",
    "GptOssModel",
    "InternS2MobiusConfig",
    "InternS2MobiusForCausalLM",
    "InternS2MobiusForConditionalGeneration",
    "InternS2MobiusForSequenceClassification",
    "InternS2MobiusModel",
    "InternS2MobiusTextConfig",
    "InternS2MobiusVisionConfig",
    "MiniCPMConfig",
    "MiniCPMForCausalLM",
    "MiniCPMForSequenceClassification",
    "MiniCPMModel",
    "Mistral3Config",
    "Mistral3ForConditionalGeneration",
    "Mistral3ForSequenceClassification",
    "Mistral3Model",
    "Mistral3TextConfig",
    "PanguEmbeddedConfig",
    "PanguEmbeddedForCausalLM",
    "PanguEmbeddedForSequenceClassification",
    "PanguEmbeddedModel",
    "PanguProMoEConfig",
    "PanguProMoEV2ForCausalLM",
    "PanguProMoEV2ForSequenceClassification",
    "PanguProMoEV2Model",
    "PanguUltraMoEConfig",
    "PanguUltraMoEForCausalLM",
    "PanguUltraMoEForSequenceClassification",
    "PanguUltraMoEModel",
    "override_builtin",
]


def _register(config_class: Any) -> None:
    transformers.AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    for auto_class, name in config_class.auto_classes.items():
        getattr(transformers, auto_class).register(config_class, globals()[name], exist_ok=True)


def override_builtin() -> None:
    """Makes the Auto classes use this package for gpt-oss and Mistral3 too, for the rest of the process."""
    _register(GptOssConfig)
    _register(Mistral3Config)


for _config_class in (InternS2MobiusConfig, MiniCPMConfig, PanguEmbeddedConfig, PanguProMoEConfig, PanguUltraMoEConfig):
    _register(_config_class)
