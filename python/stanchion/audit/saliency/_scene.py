"""The scores of one image's objects, and their overlay."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from stanchion._arrays import Labels, as_finite
from stanchion.audit.saliency._images import Pixels
from stanchion.audit.saliency._scores import Score
from stanchion.common.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_SIDE_DRAWN = 1000


@dataclass(frozen=True)
class Geometry:
    area: float  # as a share of the image
    distance: float  # from the mask's centroid to the image's centre, as a share of the diagonal
    saliency: float | None  # the map's largest value in the mask


def geometry(mask: ArrayLike, saliency_map: ArrayLike | None = None) -> Geometry:
    """What `biases` needs to know of an object."""
    inside = np.asarray(mask, bool)
    if inside.ndim != 2 or not inside.any():
        raise ValueError(f"mask must have two dimensions and not be empty, got {inside.shape}")
    offset = np.argwhere(inside).mean(0) - (np.array(inside.shape) - 1) / 2
    peak = None
    if saliency_map is not None:
        peak = float(as_finite("saliency_map", saliency_map, inside.shape)[inside].max())
    return Geometry(float(inside.mean()), float(np.hypot(*offset) / np.hypot(*inside.shape)), peak)


@dataclass(frozen=True, eq=False)
class Removal:
    name: str
    score: Score
    descriptions: list[str]
    control_descriptions: list[str]
    geometry: Geometry | None  # these three are None for an edited image without a mask
    control_area: float | None  # less than the object's, if there is too little background
    mask: Labels | None = field(repr=False)


@dataclass(frozen=True, eq=False)
class Scene:
    objects: list[Removal]  # the largest shift first
    noise_floor: float
    descriptions: list[str]
    repeated_descriptions: list[str]
    skipped: dict[str, str]  # masks, each with the reason
    unscored: int  # replies that held no description, and are left out
    image: Pixels = field(repr=False)

    def plot(self) -> "Figure":
        """The image with each object tinted by its shift, and the shifts beside their controls."""
        figure = new_figure(12, max(4.5, 1.5 + 0.3 * len(self.objects)))
        picture, bars = figure.subplots(1, 2, width_ratios=[4, 3])
        self._draw_overlay(picture)
        places, scores = np.arange(len(self.objects)), [each.score for each in self.objects]
        colours = ["C3" if score.verdict == "clear" else "silver" for score in scores]
        bars.barh(places, [score.shift for score in scores], 0.6, color=colours)
        bars.axvline(self.noise_floor, color="black", linestyle="--", label="noise floor")
        controls = [np.nan if score.control is None else score.control for score in scores]
        bars.plot(controls, places, "D", color="C0", label="control: background removed")
        bars.set_yticks(places, [f"{literal(o.name, 24)}\n{o.score.verdict}" for o in self.objects])
        bars.set(ylim=(max(len(places), 3) - 0.5, -0.5), xlabel="shift of the descriptions")
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
        return figure

    def _draw_overlay(self, axes: Any) -> None:
        step = -(-max(self.image.shape) // _LONGEST_SIDE_DRAWN)
        axes.imshow(self.image[::step, ::step])
        axes.set_axis_off()
        top = max(self.objects[0].score.shift - self.noise_floor, 1e-9)
        for each in reversed(self.objects):
            if each.mask is None or not (mask := each.mask[::step, ::step]).any():
                continue
            is_clear = each.score.verdict == "clear"
            strength = 0.55 * (each.score.shift - self.noise_floor) / top * is_clear
            axes.imshow(mask[..., None] * np.array([1, 0, 0, strength], np.float32))
            if min(mask.shape) > 1:
                axes.contour(mask, [0.5], colors="white", linestyles="-" if is_clear else "--")
            row, column = np.argwhere(mask).mean(0)
            box = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 2}
            label = f"{literal(each.name, 24)} {each.score.shift:.2f}"
            axes.text(column, row, label, ha="center", va="center", size=9, bbox=box)
