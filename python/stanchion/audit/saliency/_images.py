"""Photographs, from arrays and files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.common.extras import require_extra

Pixels = NDArray[np.uint8]  # (height, width, 3)
Picture = Any  # a file, a Pillow image or an array of bytes

MAX_PIXELS = 64_000_000
MAX_OBJECTS = 50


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
    image = upright(name, picture)
    if image.mode[0] in "IF":  # more than 8 bits of grey, which a conversion would clip
        grey = np.nan_to_num(np.asarray(image, float)).clip(0)
        image = Image.fromarray((255 * grey / (grey.max() or 1)).round().astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return np.array(Image.alpha_composite(white, image.convert("RGBA")).convert("RGB"))


def read_image(path: str | Path) -> Pixels:
    """As `Explainer` sees it: upright, in RGB, and with white behind what is transparent."""
    return pixels_of("image", path)


def read_edited(paths: Iterable[str | Path]) -> dict[str, Path]:
    """For `Explainer.explain`: image files, or those in folders, by the objects that they lack."""
    files = [f for path in paths for f in files_of(Path(path), {".png", ".jpg", ".jpeg", ".webp"})]
    if len(named := {file.stem: file for file in files}) < len(files):
        raise ValueError("the edited images must name each object once")
    return named


def files_of(path: Path, suffixes: set[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [f for f in sorted(path.iterdir()) if f.suffix.lower() in suffixes and f.name[0] != "."]
    if not files:
        raise ValueError(f"{path} holds no {' or '.join(sorted(suffixes))} file")
    return files


def check_count(count: int) -> None:
    if count > MAX_OBJECTS:
        raise ValueError(f"there must be at most {MAX_OBJECTS} objects, got {count}")


def upright(name: str, picture: Picture) -> Any:
    from PIL import Image, ImageOps

    if isinstance(picture, str | Path):
        with Path(picture).open("rb") as file, _naming(picture), Image.open(file) as image:
            return upright(str(picture), image)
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
