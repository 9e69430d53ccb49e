"""What the solvers raise."""

from typing import Any


class NotConvergedError(RuntimeError):
    """The tolerance was not reached. The bounds of `solution` are wider, but still hold."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution
