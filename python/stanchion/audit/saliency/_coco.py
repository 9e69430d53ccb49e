"""Masks from a COCO annotation file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from stanchion._arrays import Labels
from stanchion.audit.saliency._images import MAX_PIXELS, check_count

_MAX_COCO_BYTES = 2**29


def read_coco(path: Path, image_name: str) -> list[tuple[str, Labels]]:
    if path.stat().st_size > _MAX_COCO_BYTES:
        raise ValueError(f"{path} must be at most {_MAX_COCO_BYTES:,} bytes")
    try:
        coco = json.loads(path.read_bytes())
        names = {category["id"]: str(category["name"]) for category in coco.get("categories", [])}
        images = [
            each
            for each in coco["images"]
            if each["file_name"].replace("\\", "/").split("/")[-1].casefold()
            == image_name.casefold()
        ]
        if len(images) != 1:
            raise ValueError(f"it must list one image named {image_name}, got {len(images)}")
        own = [each for each in coco["annotations"] if each["image_id"] == images[0]["id"]]
        check_count(len(own))
        size = int(images[0]["height"]), int(images[0]["width"])
        return [(names.get(each.get("category_id"), "object"), _drawn(each, *size)) for each in own]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a COCO annotation file: {error!r}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _run_total(packed: str | bytes) -> int:
    """COCO packs a run in signed groups of five bits, from the fourth on as a difference."""
    runs: list[int] = []
    value = bits = 0
    for byte in packed.encode() if isinstance(packed, str) else packed:
        value, bits = value | ((byte - 48) & 31) << bits, bits + 5
        if not (byte - 48) & 32:
            value -= (value >> (bits - 1)) << bits
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = bits = 0
    return sum(runs) if min(runs, default=0) >= 0 else -1


def _drawn(annotation: dict[str, Any], height: int, width: int) -> Labels:
    from pycocotools import mask as coco

    shape = annotation.get("segmentation")
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"the image must have 1 to {MAX_PIXELS:,} pixels")
    if isinstance(shape, dict):
        if list(shape["size"]) != [height, width]:
            raise ValueError(f"a mask's size must be {[height, width]}, got {shape['size']}")
        if not isinstance(shape["counts"], str):
            shape = coco.frPyObjects(shape, height, width)
        # Runs that stop short would leave the rest of the mask as whatever was in memory.
        if _run_total(shape["counts"]) != height * width:
            raise ValueError(f"a mask's runs must add up to {height * width:,} pixels")
        return np.asarray(coco.decode(shape), bool)
    if not (polygons := [polygon for polygon in shape or [] if len(polygon) >= 6]):
        x, y, w, h = annotation["bbox"]
        polygons = [[x, y, x + w, y, x + w, y + h, x, y + h]]
    if not all(abs(value) <= 2 * max(height, width) for polygon in polygons for value in polygon):
        raise ValueError("a polygon lies far outside the image")
    return np.asarray(coco.decode(coco.merge(coco.frPyObjects(polygons, height, width))), bool)
