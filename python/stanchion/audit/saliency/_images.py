"""Photographs and masks, from arrays and files."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.common.extras import require_extra
from stanchion.common.statistics import Labels

Pixels = NDArray[np.uint8]  # (height, width, 3)
Picture = Any  # a file, a Pillow image or an array of bytes

MAX_PIXELS = 64_000_000
MAX_OBJECTS = 50
_MAX_COCO_BYTES = 2**29


def pixels_of(name: str, picture: Picture) -> Pixels:
    """Upright as a viewer shows it, and with white behind what is transparent."""
    require_extra("vision")
    from PIL import Image

    if isinstance(picture, np.ndarray):
        if (
            picture.dtype != np.uint8
            or picture.shape[2:] not in ((), (3,), (4,))
            or picture.ndim < 2
        ):
            raise ValueError(
                f"{name} must be bytes of shape (height, width, 3), got {picture.dtype} "
                f"{picture.shape}"
            )
        picture = Image.fromarray(picture)
    image = _upright(name, picture)
    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return np.array(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"))


def mask_of(name: str, picture: Picture) -> Labels:
    """What is more than half as bright as the brightest pixel."""
    values = picture if isinstance(picture, np.ndarray) else _brightness(_upright(name, picture))
    if np.ndim(values) != 2:
        raise ValueError(f"{name} must have shape (height, width), got {np.shape(values)}")
    top = np.max(values, initial=0)
    if 1 < top < 128 and len(np.unique(values)) > 2:
        raise ValueError(f"{name} looks like a map of several labels; give a mask for each object")
    return np.asarray(values > top / 2)


def read_masks(paths: Iterable[str | Path] | str | Path, image: str | Path) -> dict[str, Labels]:
    """The masks of `image`: PNG files, folders of them, or a COCO annotation file."""
    require_extra("vision")
    named: list[tuple[str, Labels]] = []
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if path.suffix.lower() == ".json":
            named += _from_coco(path, Path(image).name)
            continue
        files = [file for file in files_of(path, {".png"}) if not file.samefile(image)]
        check_count(len(named) + len(files))
        named += [(file.stem, mask_of(str(file), file)) for file in files]
    return numbered(named)


def files_of(path: Path, suffixes: set[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [f for f in sorted(path.iterdir()) if f.suffix.lower() in suffixes and f.name[0] != "."]
    if not files:
        raise ValueError(f"{path} holds no {' or '.join(sorted(suffixes))} file")
    return files


def numbered(named: list[tuple[str, Labels]]) -> dict[str, Labels]:
    """Two cups become "cup 1" and "cup 2"."""
    totals, masks = Counter(name for name, _ in named), {}
    for name, mask in named:
        choices = (f"{name} {number}" for number in range(1, len(named) + 1))
        free = (each for each in choices if each not in masks and each not in totals)
        masks[name if totals[name] == 1 else next(free)] = mask
    return masks


def check_count(count: int) -> None:
    if count > MAX_OBJECTS:
        raise ValueError(f"there must be at most {MAX_OBJECTS} objects, got {count}")


def _brightness(image: Any) -> np.ndarray:
    """Of a cut-out, its opacity."""
    if (
        image.has_transparency_data
        and (alpha := np.asarray(image.convert("RGBA"))[..., 3]).min() < 128
    ):
        return alpha
    is_grey = len(image.getbands()) == 1 and image.mode != "P"
    return np.asarray(image) if is_grey else np.asarray(image.convert("RGB")).max(2)


def _upright(name: str, picture: Picture) -> Any:
    from PIL import Image, ImageOps

    if isinstance(picture, str | Path):
        with Path(picture).open("rb") as file, _naming(picture), Image.open(file) as image:
            return _upright(str(picture), image)
    if not isinstance(picture, Image.Image):
        raise TypeError(
            f"{name} must be a file, an image or an array, got {type(picture).__name__}"
        )
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise ValueError(f"{name} must have 1 to {MAX_PIXELS:,} pixels, got {picture.size}")
    return ImageOps.exif_transpose(picture)


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(f"{path} must have at most {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError):
        raise ValueError(f"{path} is damaged, or is not an image that Pillow reads") from None


def _from_coco(path: Path, image_name: str) -> list[tuple[str, Labels]]:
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


def _drawn(annotation: dict[str, Any], height: int, width: int) -> Labels:
    from pycocotools import mask as coco

    shape = annotation.get("segmentation")
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"the image must have 1 to {MAX_PIXELS:,} pixels")
    if isinstance(shape, dict):
        if list(shape["size"]) != [height, width]:
            raise ValueError(f"a mask's size must be {[height, width]}, got {shape['size']}")
        is_packed = isinstance(shape["counts"], str)
        return np.asarray(
            coco.decode(shape if is_packed else coco.frPyObjects(shape, height, width)), bool
        )
    if not (polygons := [polygon for polygon in shape or [] if len(polygon) >= 6]):
        x, y, w, h = annotation["bbox"]
        polygons = [[x, y, x + w, y, x + w, y + h, x, y + h]]
    if not all(abs(value) <= 2 * max(height, width) for polygon in polygons for value in polygon):
        raise ValueError("a polygon lies far outside the image")
    return np.asarray(coco.decode(coco.merge(coco.frPyObjects(polygons, height, width))), bool)
