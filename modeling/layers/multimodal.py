"""A text stack behind a vision tower, whose features take the place of placeholder tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling, MoeModelOutputWithPast

from .decoder import Decoder
from .pretrained import FleetPreTrainedModel


def joined_features(output: Any) -> Tensor:
    """[placeholders, D] from the output of a vision tower."""
    features = output.pooler_output
    return features.flatten(0, -2) if torch.is_tensor(features) else torch.cat(list(features))


class MultimodalModel(FleetPreTrainedModel):
    language_model: Decoder

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.language_model.embed_tokens = value

    def run_text_stack(
        self, input_ids: Tensor | None, inputs_embeds: Tensor | None, encoded: Mapping[str, Any], **kwargs: Any
    ) -> MoeModelOutputWithPast:
        """`encoded` maps "image" and "video" to outputs whose `pooler_output` lists the features of each."""
        encoded = {modality: output for modality, output in encoded.items() if output is not None}
        if encoded and (input_ids is None) != (inputs_embeds is None):
            embeddings = inputs_embeds if input_ids is None else self.language_model.embed(input_ids)
            assert embeddings is not None
            for modality, output in encoded.items():
                embeddings = self._insert(embeddings, input_ids, modality, joined_features(output))
            input_ids, inputs_embeds = None, embeddings
        for option in ("output_hidden_states", "output_attentions"):
            if kwargs.get(option) is None:
                kwargs[option] = getattr(self.config, option) or None
        if kwargs.get("return_dict") is None:
            kwargs["return_dict"] = self.config.return_dict
        return self.language_model(input_ids=input_ids, inputs_embeds=inputs_embeds, **kwargs)

    def placeholders(self, embeddings: Tensor | None, input_ids: Tensor | None, token_id: int) -> Tensor:
        """bool [B, T]."""
        if input_ids is not None:
            return input_ids == token_id
        assert embeddings is not None
        return (embeddings == self.language_model.embed(torch.tensor([[token_id]], device=embeddings.device))).all(-1)

    def without_cached_features(self, encoded: Mapping[str, Any], input_ids: Tensor, seen: int) -> dict[str, Any]:
        """A processor gives the images of a whole conversation, whose first `seen` columns are already cached."""
        remaining = dict(encoded)
        for modality, output in encoded.items():
            columns = (input_ids == getattr(self.config, f"{modality}_token_id")).nonzero()[:, 1]
            if output is not None and len(features := joined_features(output)) == len(columns):
                new = features[columns.to(features.device) >= seen]
                remaining[modality] = BaseModelOutputWithPooling(pooler_output=(new,)) if len(new) else None
        return remaining

    def _insert(self, embeddings: Tensor, input_ids: Tensor | None, modality: str, features: Tensor) -> Tensor:
        token_id = getattr(self.config, f"{modality}_token_id")
        places = self.placeholders(embeddings, input_ids, token_id).to(embeddings.device)
        if (count := int(places.sum())) != len(features):
            raise ValueError(
                f"The prompt has {count} {modality} tokens (id {token_id}), but the {modality}s give "
                f"{len(features)} features. Build both with the model's processor."
            )
        return embeddings.masked_scatter(places[..., None], features.to(embeddings))
