"""Hugging Face models that look at images."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from stanchion.audit.saliency._defaults import LARGEST_AREA
from stanchion.audit.saliency._images import Pixels, check_count
from stanchion.audit.saliency._masks import numbered
from stanchion.audit.saliency._removal import outline
from stanchion.common.lm.loading import cache_argument, fingerprint, load_with_processor
from stanchion._arrays import Labels
from stanchion.common.training import inference, placed, seeded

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
    def __init__(self, name: str | Path, prompt: str, max_tokens: int, device: str | None) -> None:
        classes = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
        self._model, self._processor = load_with_processor(name, *classes, device=device)
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False  # or up to 17 tiles
        if any(token in prompt for token in self._processor.tokenizer.all_special_tokens):
            raise ValueError(f"prompt must hold none of the model's control tokens, got {prompt!r}")
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        self._prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        self._max_tokens, self.identity = max_tokens, fingerprint(self._model.parameters())

    def __call__(self, pixels: Pixels, count: int, temperature: float, seed: int) -> list[str]:
        """The image is encoded once, and all samples go on from that pass's cache."""
        model, start = self._model, self._processor.tokenizer.bos_token
        encoded = self._processor(
            text=self._prompt,
            images=[Image.fromarray(pixels)],
            add_special_tokens=not (start and self._prompt.startswith(start)),
            return_tensors="pt",
        )
        inputs, argument = _for(model, encoded), cache_argument(model) or ""
        tokens = inputs["input_ids"]
        early = {k: v[:, :-1] if v.shape == tokens.shape else v for k, v in inputs.items()}
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0}
        with inference(model), seeded(seed):
            cache = getattr(model(**early, use_cache=True, logits_to_keep=1), argument)
            cache.batch_repeat_interleave(count)
            found = model.generate(
                input_ids=tokens.repeat(count, 1),
                attention_mask=torch.ones_like(tokens).repeat(count, 1),
                max_new_tokens=self._max_tokens,
                do_sample=True,
                **{argument: cache} | sampling,
            )
        texts = self._processor.batch_decode(found[:, tokens.shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]


def _for(model: Any, inputs: Any) -> dict[str, Any]:
    return {name: placed(value, next(model.parameters())) for name, value in inputs.items()}
