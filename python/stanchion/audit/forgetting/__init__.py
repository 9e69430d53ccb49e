"""Where a model forgets as it learns tasks in turn: in its head, or in its features."""

from stanchion.common.extras import require_extra

require_extra("models")

from stanchion.audit.forgetting._callback import TrackerCallback  # noqa: E402
from stanchion.audit.forgetting._heads import Tuning, tune_head  # noqa: E402
from stanchion.audit.forgetting._learners import Classifier, LanguageModel  # noqa: E402
from stanchion.audit.forgetting._report import Report, Tradeoff, Transfer, tradeoff  # noqa: E402
from stanchion.audit.forgetting._snapshots import Snapshot, from_features  # noqa: E402
from stanchion.audit.forgetting._tracker import Task, Tracker  # noqa: E402

__all__ = [
    "Classifier",
    "LanguageModel",
    "Report",
    "Snapshot",
    "Task",
    "Tracker",
    "TrackerCallback",
    "Tradeoff",
    "Transfer",
    "Tuning",
    "from_features",
    "tradeoff",
    "tune_head",
]
