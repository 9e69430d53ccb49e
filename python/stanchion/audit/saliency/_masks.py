"""Masks, as tools save them."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from stanchion._arrays import Labels
from stanchion.audit.saliency._coco import read_coco
from stanchion.audit.saliency._images import Picture, check_count, files_of, upright
from stanchion.common.extras import require_extra


def read_masks(paths: Iterable[str | Path] | str | Path, image: str | Path) -> dict[str, Labels]:
    """The masks of `image`: PNG files, folders of them, or a COCO annotation file."""
    require_extra("vision")
    named: list[tuple[str, Labels]] = []
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if path.suffix.lower() == ".json":
            named += read_coco(path, Path(image).name)
            continue
        files = [file for file in files_of(path, {".png"}) if _may_be_a_mask(file, Path(image))]
        check_count(len(named) + len(files))
        named += [(file.stem, mask_of(str(file), file)) for file in files]
    return numbered(named)


def mask_of(name: str, picture: Picture) -> Labels:
    """What is over half as bright as the brightest pixel, or has a probability over 0.5."""
    values = picture if isinstance(picture, np.ndarray) else _brightness(upright(name, picture))
    if np.ndim(values) != 2:
        raise ValueError(f"{name} must have shape (height, width), got {np.shape(values)}")
    if values.dtype.kind == "f" and values.max(initial=0) < 128:
        return np.asarray(values > (0.5 if values.min(initial=0) >= 0 else 0))  # or logits
    # A soft edge has many levels, and a plain mask two.
    if len(levels := np.unique(values)) > 2 and (len(levels) < 8 or levels[-1] < 128):
        _refuse_flat_levels(name, values, levels)
    return np.asarray(values > values.max(initial=0) / 2)


def _refuse_flat_levels(name: str, values: np.ndarray, levels: np.ndarray) -> None:
    """A level between the ends that fills whole squares is a label, and not a blurred edge."""
    from scipy import ndimage

    for level in levels[1:-1]:
        if ndimage.binary_erosion(values == level, np.ones((3, 3))).any():
            raise ValueError(f"{name} looks like a map of several labels; give each object a mask")


def numbered(named: list[tuple[str, Labels]]) -> dict[str, Labels]:
    """Two cups become "cup 1" and "cup 2"."""
    totals, masks = Counter(name for name, _ in named), {}
    for name, mask in named:
        choices = (f"{name} {number}" for number in range(1, len(named) + 1))
        free = (each for each in choices if each not in masks and each not in totals)
        masks[name if totals[name] == 1 else next(free)] = mask
    return masks


def _brightness(image: Any) -> np.ndarray:
    """Of a cut-out, its opacity."""
    if (
        image.has_transparency_data
        and (alpha := np.asarray(image.convert("RGBA"))[..., 3]).min() < 128
    ):
        return alpha
    colours = image.convert("RGB").getcolors() if image.mode == "P" else []
    if len(colours) > 2 and any(len(set(colour)) > 1 for _, colour in colours):
        return np.asarray(image)  # the numbers of its labels
    is_grey = len(image.getbands()) == 1 and image.mode != "P"
    return np.asarray(image) if is_grey else np.asarray(image.convert("RGB")).max(2)


def _may_be_a_mask(file: Path, image: Path) -> bool:
    """The photograph and its overlay may lie in the same folder."""
    return not (file.samefile(image) or file.name.endswith(".saliency.png"))
