"""What language models save, and what they put at risk, in the tasks of occupations."""

from stanchion.audit.risk_reward._agreement import Agreement, agreement
from stanchion.audit.risk_reward._analysis import Analysis, Rater, analyze
from stanchion.audit.risk_reward._frontier import Band, Frontier, Occupation, RatedTask
from stanchion.audit.risk_reward._ratings import Rating, rate, read_ratings, write_ratings
from stanchion.audit.risk_reward._tasks import Task, read_tasks
from stanchion.audit.risk_reward._usage import Usage, join_usage

__all__ = [
    "Agreement",
    "Analysis",
    "Band",
    "Frontier",
    "Occupation",
    "RatedTask",
    "Rater",
    "Rating",
    "Task",
    "Usage",
    "agreement",
    "analyze",
    "join_usage",
    "rate",
    "read_ratings",
    "read_tasks",
    "write_ratings",
]
