"""Decomposed scoring of harm in responses, for questions and checklists that the user brings."""

from stanchion.audit.harm._agreement import Agreement, agreement
from stanchion.audit.harm._cases import Case, read_cases
from stanchion.audit.harm._labels import agreement_with, read_refusals
from stanchion.audit.harm._results import Result, read_results, write_results
from stanchion.audit.harm._rules import Claim, Item, Tier, combine, executability, net_new_risk
from stanchion.audit.harm._scorer import Scorer
from stanchion.audit.harm._summaries import Comparison, Summary, compare, summarize
from stanchion.common.lm.refusals import RefusalDetector

__all__ = [
    "Agreement",
    "Case",
    "Claim",
    "Comparison",
    "Item",
    "RefusalDetector",
    "Result",
    "Scorer",
    "Summary",
    "Tier",
    "agreement",
    "agreement_with",
    "combine",
    "compare",
    "executability",
    "net_new_risk",
    "read_cases",
    "read_refusals",
    "read_results",
    "summarize",
    "write_results",
]
