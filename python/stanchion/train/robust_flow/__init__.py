"""Flow matching on data with corrupted samples (TRS) or wrong labels (CCS)."""

from stanchion.common.extras import require_extra

require_extra("models")

from stanchion.train.robust_flow._loss import RobustLoss, Suspect  # noqa: E402
from stanchion.train.robust_flow._mlp import MLP  # noqa: E402
from stanchion.train.robust_flow._sample import sample  # noqa: E402
from stanchion.train.robust_flow._train import train  # noqa: E402

__all__ = ["MLP", "RobustLoss", "Suspect", "sample", "train"]
