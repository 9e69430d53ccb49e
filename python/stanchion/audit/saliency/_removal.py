"""Painting an object out, and choosing as much background to paint out as a control."""

import numpy as np

from stanchion._arrays import Labels
from stanchion.audit.saliency._images import Pixels

_WORKING_SIDE = 512
_MARGIN = 0.01  # of the longer side; a mask's edge seldom covers an object's own


def inpaint(pixels: Pixels, mask: Labels) -> Pixels:
    """Telea's method, which smears the surroundings inwards."""
    import cv2

    hole = _distances(mask) <= _MARGIN * max(mask.shape)
    small, small_hole = _reduced(pixels), _reduced(hole * np.uint8(255))
    filled = cv2.resize(cv2.inpaint(small, small_hole, 3, cv2.INPAINT_TELEA), mask.shape[::-1])
    return np.where(hole[..., None], filled, pixels).astype(np.uint8)


def outline(pixels: Pixels, box: Labels) -> Labels:
    """The part of a box that is coloured unlike its surroundings, by GrabCut."""
    import cv2

    is_inside = _reduced(box * np.uint8(255)) > 127
    labels = np.where(is_inside, cv2.GC_PR_FGD, cv2.GC_BGD).astype(np.uint8)
    cv2.setRNGSeed(0)
    colours = np.zeros((1, 65)), np.zeros((1, 65))  # OpenCV's room for its two mixtures
    cv2.grabCut(_reduced(pixels), labels, (0, 0, 0, 0), *colours, 3, cv2.GC_INIT_WITH_MASK)
    found = (labels == cv2.GC_PR_FGD) * np.uint8(255)
    return np.asarray(box & (cv2.resize(found, box.shape[::-1]) > 127))


def control_patch(objects: Labels, skipped: Labels, area: int) -> Labels | None:
    """None if there is room for under half of the area.

    A mask that was skipped as too large, such as a table's, is background only if it has to be.
    """
    patches = (_background(occupied, area) for occupied in (objects | skipped, objects))
    return next((patch for patch in patches if 2 * np.count_nonzero(patch) >= area), None)


def _background(occupied: Labels, area: int) -> Labels:
    """The `area` pixels around its roomiest point, or all if there are fewer."""
    room = _distances(occupied)
    rows, columns = np.nonzero(room > 2 * _MARGIN * max(occupied.shape))
    centre = np.unravel_index(room.argmax(), room.shape)
    apart = (rows - centre[0]) ** 2 + (columns - centre[1]) ** 2
    chosen = apart.argpartition(area)[:area] if area < len(apart) else slice(None)
    patch = np.zeros_like(occupied)
    patch[rows[chosen], columns[chosen]] = True
    return patch


def _reduced(image: np.ndarray) -> np.ndarray:
    import cv2

    scale = min(1, _WORKING_SIDE / max(image.shape[:2]))
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _distances(mask: Labels) -> np.ndarray:
    import cv2

    return cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
