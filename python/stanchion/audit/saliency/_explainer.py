"""Finds an image's objects, removes each, and measures how far its descriptions move."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from stanchion._arrays import Labels
from stanchion._options import DeviceMap, check_number
from stanchion.audit.saliency import _defaults
from stanchion.audit.saliency._describers import Describer
from stanchion.audit.saliency._images import Picture, Pixels, check_count, pixels_of
from stanchion.audit.saliency._masks import mask_of
from stanchion.audit.saliency._removal import control_patch, inpaint
from stanchion.audit.saliency._scene import Removal, Scene, geometry
from stanchion.audit.saliency._scores import Embedder, embedder_of, from_descriptions
from stanchion.common.extras import require_extra
from stanchion.common.lm.cache import Replies
from stanchion.common.lm.responders import Respondent
from stanchion.common.progress import track

_NOTABLE_OVERLAP = 0.1  # of the smaller mask


class Explainer:
    """Counterfactual semantic saliency. Functions that are passed in get Pillow images.

    Args:
        describer: A vision-language model's name or folder, a `ChatServer`, or a function that
            gives one description of an image for each call. To have a function's descriptions
            cached, give it a name: `{"name": function}`.
        detector: An object detector's name or folder, or a function that gives masks by name. It is
            loaded only for an image that comes without masks.
        remover: A function from an image and a mask to the image without what is masked. By
            default, Telea's inpainting.
        embedder: A sentence model, or a function from texts to their vectors.
        confidence: The least that the detector must have in an object.
        cache: A file that keeps the descriptions, from which a run resumes.
    """

    def __init__(
        self,
        describer: Respondent = _defaults.DESCRIBER,
        *,
        detector: str | Path | Callable[[Any], Mapping[str, Any]] = _defaults.DETECTOR,
        remover: Callable[[Any, Labels], Picture] | None = None,
        embedder: str | Path | Embedder = _defaults.EMBEDDER,
        prompt: str = _defaults.PROMPT,
        samples: int = _defaults.SAMPLES,
        temperature: float = _defaults.TEMPERATURE,
        max_tokens: int = _defaults.MAX_TOKENS,
        confidence: float = _defaults.CONFIDENCE,
        cache: str | Path | None = None,
        seed: int = 0,
        device: str | None = None,
        device_map: DeviceMap = None,
    ) -> None:
        require_extra("vision")
        self._detector, self._remover, self._device = detector, remover, device
        self._confidence = check_number("confidence", confidence, "(0, 1)")
        self._replies = Replies(cache)
        self._describer = Describer(
            describer,
            self._replies,
            prompt=prompt,
            samples=samples,
            temperature=temperature,
            max_tokens=max_tokens,
            seed=seed,
            device=device,
            device_map=device_map,
        )
        self._embed = embedder_of(embedder, device)

    def explain(
        self,
        image: Picture,
        masks: Mapping[str, Any] | None = None,
        *,
        edited: Mapping[str, Picture] | None = None,
        progress: bool = False,
    ) -> Scene:
        """An image is a file, a Pillow image or an array of bytes.

        Args:
            masks: By object, an array or an image. By default, what the detector finds.
            edited: By object, the image without it, in place of the remover's. The control still
                needs the object's mask, and is made by the remover.
        """
        from PIL import Image

        pixels, ready = pixels_of("image", image), dict(edited or {})
        if masks is None:
            masks = {} if ready else self._detect(Image.fromarray(pixels))
        if not isinstance(masks, Mapping):
            raise TypeError(f"masks must be a dict by name, got {type(masks).__name__}")
        check_count(len({*masks, *ready}))
        kept, skipped, too_large = _usable(masks, pixels, ready)
        if not (names := [name for name in {**kept, **ready} if name not in skipped]):
            reasons = "".join(f"; {name} {why}" for name, why in skipped.items())
            raise ValueError(
                f"there is no object to remove{reasons or '; give masks, or lower the confidence'}"
            )
        _check_edited(ready, masks, pixels)
        occupied = np.logical_or.reduce([*kept.values()])
        texts, controls, areas = {}, {}, {}
        with self._replies.opened():
            original, repeat = self._describer.describe(pixels, times=2)
            for name in track(names, "Describing", unit="object", progress=progress):
                without = (
                    pixels_of(name, ready[name])
                    if name in ready
                    else self._remove(pixels, kept[name])
                )
                (texts[name],) = self._describer.describe(without)
                patch = (
                    control_patch(occupied, too_large, kept[name].sum()) if name in kept else None
                )
                if patch is not None:
                    (controls[name],) = self._describer.describe(self._remove(pixels, patch))
                    areas[name] = float(patch.mean())
        scores = from_descriptions(
            original, texts, repeat=repeat, controls=controls, embedder=self._embed
        )
        objects = [
            Removal(
                name=name,
                score=scores[name],
                descriptions=texts[name],
                control_descriptions=controls.get(name, []),
                geometry=geometry(kept[name]) if name in kept else None,
                control_area=areas.get(name),
                mask=kept.get(name),
            )
            for name in sorted(names, key=lambda name: -scores[name].shift)
        ]
        given = [original, repeat, *texts.values(), *controls.values()]
        unscored = sum(self._describer.samples - len(each) for each in given)
        floor = objects[0].score.noise_floor or 0.0
        return Scene(objects, floor, original, repeat, skipped, unscored, pixels)

    @cached_property
    def _detect(self) -> Callable[[Any], Mapping[str, Any]]:
        if callable(self._detector):
            return self._detector
        require_extra("models")
        from stanchion.audit.saliency._models import LocalDetector

        return LocalDetector(self._detector, self._confidence, self._device)

    def _remove(self, pixels: Pixels, mask: Labels) -> Pixels:
        from PIL import Image

        if self._remover is None:
            return inpaint(pixels, mask)
        return pixels_of(
            "what remover returns", self._remover(Image.fromarray(pixels), mask.copy())
        )


def _check_edited(edited: Mapping[str, Picture], masks: Mapping[str, Any], pixels: Pixels) -> None:
    for name, picture in edited.items():
        height, width, _ = pixels_of(f"edited[{name!r}]", picture).shape
        if abs(np.log(width * pixels.shape[0] / (height * pixels.shape[1]))) > 0.1:
            warnings.warn(f"the edited image {name!r} is not of the original's shape", stacklevel=3)
        if masks and name not in masks:
            warnings.warn(f"the edited image {name!r} has no mask of its name", stacklevel=3)


def _usable(
    masks: Mapping[str, Any], pixels: Pixels, edited: Mapping[str, Picture]
) -> tuple[dict[str, Labels], dict[str, str], Labels]:
    """Those to remove, why the others are skipped, and what these cover."""
    kept, skipped, covered = {}, {}, np.zeros(pixels.shape[:2], bool)
    for name, given in masks.items():
        mask = mask_of(f"masks[{name!r}]", given)
        if mask.shape != pixels.shape[:2]:
            raise ValueError(
                f"the mask {name!r} must have the image's height and width, {pixels.shape[:2]}, "
                f"got {mask.shape}"
            )
        if 0 < (area := mask.mean()) <= (1 if name in edited else _defaults.LARGEST_AREA):
            kept[name] = mask
        else:
            skipped[name] = f"covers {area:.0%} of the image" if area else "is empty"
            covered |= mask
    sizes = {name: np.count_nonzero(mask) for name, mask in kept.items()}
    pairs = [
        f"{a} and {b}"
        for a, b in combinations(kept, 2)
        if np.count_nonzero(kept[a] & kept[b]) > _NOTABLE_OVERLAP * min(sizes[a], sizes[b])
    ]
    if pairs:
        warnings.warn(
            f"masks overlap, so removing one cuts into the other: {', '.join(pairs)}", stacklevel=3
        )
    return kept, skipped, covered
