"""Hugging Face models that look at images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from stanchion._arrays import Labels
from stanchion.audit.saliency._defaults import LARGEST_AREA
from stanchion.audit.saliency._images import check_count
from stanchion.audit.saliency._masks import numbered
from stanchion.audit.saliency._removal import outline
from stanchion.common.lm.fingerprints import fingerprint
from stanchion.common.lm.loading import cache_argument, input_device, load_with_processor
from stanchion.common.lm.local import generate
from stanchion.common.lm.messages import Outcome, Reply, Request, Sampling, without_thoughts
from stanchion.common.training import inference, placed

_LARGEST_TRIMMED = 0.8  # beyond it, too little background is left to learn its colours from


class LocalDetector:
    """An object's mask is its box, which is trimmed if it is a little too large to be removed."""

    def __init__(self, name: str | Path, confidence: float, device: str | None) -> None:
        classes = transformers.AutoModelForObjectDetection, transformers.AutoImageProcessor
        self._model, self._processor = load_with_processor(name, *classes, device=device)
        self._confidence = confidence

    def __call__(self, image: Image.Image) -> dict[str, Labels]:
        with inference(self._model):
            outputs = self._model(**_for(self._model, self._processor(image, return_tensors="pt")))
        size, named = (image.height, image.width), []
        (found,) = self._processor.post_process_object_detection(
            outputs, threshold=self._confidence, target_sizes=[size]
        )
        check_count(len(found["scores"]))
        for k in found["scores"].argsort(descending=True).tolist():
            left, top, right, bottom = found["boxes"][k].float().round().clamp(0).long().tolist()
            mask = np.zeros(size, bool)
            mask[top:bottom, left:right] = True
            if LARGEST_AREA < mask.mean() <= _LARGEST_TRIMMED:
                mask = outline(np.asarray(image), mask)
            named.append((self._model.config.id2label[int(found["labels"][k])], mask))
        return numbered(named)


class LocalDescriber:
    """A responder to one prompt, whose requests differ in their image."""

    _at_once = 1

    def __init__(self, name: str | Path, prompt: str, **placement: Any) -> None:
        classes = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
        self._model, self._processor = load_with_processor(name, *classes, **placement)
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False  # or up to 17 tiles
        if any(token in prompt for token in self._processor.tokenizer.all_special_tokens):
            raise ValueError(f"prompt must hold none of the model's control tokens, got {prompt!r}")
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        self._prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        self.identity = [fingerprint(self._model)]

    def draw(self, requests: Sequence[Request]) -> list[Outcome]:
        return [self._replies(m[0]["content"][0]["image"], sampling) for m, sampling in requests]

    def _replies(self, image: Image.Image, sampling: Sampling) -> list[Reply]:
        """The image is encoded once, and all samples go on from that pass's cache."""
        model, start = self._model, self._processor.tokenizer.bos_token
        encoded = self._processor(
            text=self._prompt,
            images=[image],
            add_special_tokens=not (start and self._prompt.startswith(start)),
            return_tensors="pt",
        )
        inputs, argument = _for(model, encoded), cache_argument(model) or ""
        tokens = inputs["input_ids"]
        early = {k: v[:, :-1] if v.shape == tokens.shape else v for k, v in inputs.items()}
        with inference(model):
            cache = getattr(model(**early, use_cache=True, logits_to_keep=1), argument)
        cache.reorder_cache(tokens.new_zeros(sampling.samples))
        tokens = tokens.repeat(sampling.samples, 1)
        mask = torch.ones_like(tokens)
        found = generate(
            model, sampling, input_ids=tokens, attention_mask=mask, **{argument: cache}
        )
        texts = self._processor.batch_decode(found, skip_special_tokens=True)
        return [Reply(without_thoughts(text)) for text in texts]


def _for(model: Any, inputs: Any) -> dict[str, Any]:
    like = torch.empty(0, dtype=model.dtype, device=input_device(model))
    return {name: placed(value, like) for name, value in inputs.items()}
