"""Fine-tuned copies of one model, merged as they arrive, with a fair share for each."""

from stanchion.common.extras import require_extra

require_extra("models")

from stanchion.repair.merging._checkpoints import Checkpoint  # noqa: E402
from stanchion.repair.merging._merger import ContinualMerger  # noqa: E402
from stanchion.repair.merging._store import read_state  # noqa: E402
from stanchion.repair.merging._validation import Losses, Validation  # noqa: E402

__all__ = ["Checkpoint", "ContinualMerger", "Losses", "Validation", "read_state"]
