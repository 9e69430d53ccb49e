"""What an experiment is given, and what it returns."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stanchion.common.files.stored import replace_atomically, to_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNQUANTIFIED = "stated in the abstract; its figures were not available"


@dataclass(frozen=True)
class Setup:
    output: Path  # also for intermediate results, from which a run resumes
    quick: bool
    data: Path | None

    def find(self, stem: str) -> Path:
        """The data file with this name, in whichever format, in the folder or one below it."""
        if self.data is None:
            raise ValueError(f"--data must name a folder that holds {stem}; or use --quick")
        matches = self.matches(stem)
        if len(matches) != 1:
            raise ValueError(f"{self.data} must hold one file {stem}.*, got {len(matches)}")
        return matches[0]

    def matches(self, stem: str) -> list[Path]:
        if self.data is None:
            return []
        return sorted(self.data.glob(f"{stem}.*")) or sorted(self.data.glob(f"*/{stem}.*"))

    @property
    def runs(self) -> Path:
        return self.output / "runs"

    def kept(self, name: str, run: Callable[[], Any]) -> Any:
        """What `run` returns, as JSON would give it back. A finished run is not repeated."""
        path = self.runs / f"{name.replace(' ', '-')}.json"
        if not path.exists():
            result = run()
            with replace_atomically(path) as file:
                file.write(to_json(result))
        return json.loads(path.read_bytes())


@dataclass(frozen=True)
class Claim:
    claim: str
    paper: str
    measured: str  # or why it cannot be
    verdict: Literal["holds", "does not hold", "not testable"]

    @classmethod
    def tested(
        cls, claim: str, *, paper: str = _UNQUANTIFIED, measured: str, holds: bool
    ) -> "Claim":
        return cls(claim, paper, measured, "holds" if holds else "does not hold")

    @classmethod
    def not_testable(cls, claim: str, *, paper: str = _UNQUANTIFIED, reason: str) -> "Claim":
        return cls(claim, paper, reason, "not testable")


@dataclass(frozen=True)
class Outcome:
    claims: list[Claim]
    measurements: dict[str, Any]
    figure: "Figure"
