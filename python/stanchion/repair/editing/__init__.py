"""Facts written into a language model one at a time, with the result of one joint solve."""

from stanchion.common.extras import require_extra

require_extra("models")

from stanchion.repair.editing._answers import Answer  # noqa: E402
from stanchion.repair.editing._editor import Editor  # noqa: E402
from stanchion.repair.editing._evaluation import Evaluation, evaluate  # noqa: E402
from stanchion.repair.editing._facts import Fact, read_facts  # noqa: E402
from stanchion.repair.editing._folder import EditedFolder  # noqa: E402
from stanchion.repair.editing._locator import Keys, Locator, Targets  # noqa: E402
from stanchion.repair.editing._search import Trial, search  # noqa: E402
from stanchion.repair.editing._targets import Descent  # noqa: E402

__all__ = [
    "Answer",
    "Descent",
    "EditedFolder",
    "Editor",
    "Evaluation",
    "Fact",
    "Keys",
    "Locator",
    "Targets",
    "Trial",
    "evaluate",
    "read_facts",
    "search",
]
