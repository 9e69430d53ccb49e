"""Which objects a vision-language model relies on when it describes an image."""

from stanchion.audit.saliency._explainer import Explainer
from stanchion.audit.saliency._images import read_edited, read_image
from stanchion.audit.saliency._masks import read_masks
from stanchion.audit.saliency._scene import Geometry, Removal, Scene, geometry
from stanchion.audit.saliency._scores import Score, from_descriptions, shift
from stanchion.audit.saliency._study import Agreement, agreement, biases

__all__ = [
    "Agreement",
    "Explainer",
    "Geometry",
    "Removal",
    "Scene",
    "Score",
    "agreement",
    "biases",
    "from_descriptions",
    "geometry",
    "read_edited",
    "read_image",
    "read_masks",
    "shift",
]
