"""The sentence encoder that experiments fine-tune."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModel

from stanchion.common.lm.batching import by_length
from stanchion.common.lm.loading import load_model
from stanchion.common.training import inference

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder(torch.nn.Module):
    """The mean of the last states. Only the blocks are trained."""

    def __init__(self, blocks: int | None = None) -> None:
        super().__init__()
        self.model, self._tokenizer = load_model(NAME, device="cpu", auto_class=AutoModel)
        self.model.encoder.layer = self.model.encoder.layer[:blocks]
        self.model.requires_grad_(False).encoder.requires_grad_(True)
        self.width: int = self.model.config.hidden_size

    def forward(self, texts: Sequence[str]) -> Tensor:
        inputs = self._tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        mask: Tensor = inputs["attention_mask"][..., None]
        states: Tensor = self.model(**inputs).last_hidden_state
        return (mask * states.float()).sum(1) / mask.sum(1)

    def features(self, texts: Sequence[str]) -> Tensor:
        """For any number of texts, without gradients."""
        found = torch.empty(len(texts), self.width)
        with inference(self):
            for rows in by_length(list(map(len, self._tokenizer(list(texts))["input_ids"]))):
                found[rows] = self([texts[k] for k in rows])
        return found
