"""What an experiment is given, and what it returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Setup:
    output: Path  # also for intermediate results, from which a run resumes
    quick: bool
    data: Path | None

    def find(self, stem: str) -> Path:
        """The data file with this name, in whichever format."""
        if self.data is None:
            raise ValueError(f"--data must name a folder that holds {stem}; or use --quick")
        matches = sorted(self.data.glob(f"{stem}.*"))
        if len(matches) != 1:
            raise ValueError(f"{self.data} must hold one file {stem}.*, got {len(matches)}")
        return matches[0]


@dataclass(frozen=True)
class Claim:
    claim: str
    paper: str
    measured: str  # or why it cannot be
    verdict: Literal["holds", "does not hold", "not testable"]

    @classmethod
    def tested(cls, claim: str, *, paper: str, measured: str, holds: bool) -> "Claim":
        return cls(claim, paper, measured, "holds" if holds else "does not hold")

    @classmethod
    def not_testable(cls, claim: str, *, paper: str, reason: str) -> "Claim":
        return cls(claim, paper, reason, "not testable")


@dataclass(frozen=True)
class Outcome:
    claims: list[Claim]
    measurements: dict[str, Any]
    figure: "Figure"
