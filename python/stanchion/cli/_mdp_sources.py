"""An MDP with names for its states and actions, from a table or from Gymnasium."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stanchion.common.files.fields import Row, key_of, number_of, required, text_of, truth_of
from stanchion.common.files.tables import parse_rows
from stanchion.control import MDP

_COLUMNS = ("state", "action", "next_state", "reward")
_ROUNDED = 0.011  # three thirds, each typed as 0.33


class Named(NamedTuple):
    mdp: MDP
    states: list[str]
    actions: list[str]  # a state in which all has ended takes one more, which has no name
    grid: tuple[int, ...] | None = None


def from_gymnasium(name: str) -> Named:
    try:
        import gymnasium
    except ModuleNotFoundError:
        raise ValueError(f"{name} is no file; for a Gymnasium id, pip install gymnasium") from None
    if name not in gymnasium.registry:
        raise ValueError(f"{name} is neither a file nor a Gymnasium id, such as FrozenLake-v1")
    try:
        world: Any = gymnasium.make(name).unwrapped
    except gymnasium.error.Error as error:
        raise ValueError(f"{name}: {error}") from None
    if not hasattr(world, "P"):
        raise ValueError(f"{name} has no table of transitions")
    mdp, grid = (
        MDP.from_gymnasium(world.P),
        getattr(world, "shape", np.shape(getattr(world, "desc", 0))),
    )
    states, actions = ([*map(str, range(count))] for count in (len(world.P), mdp.shape[1]))
    return Named(
        mdp, states, actions, grid if np.prod(grid) == len(states) and len(grid) == 2 else None
    )


def from_table(path: Path) -> Named:
    """An episode ends with a step that is `terminated`, and in a state that has no rows."""
    steps = [*parse_rows("transitions", path, _step, _COLUMNS)]
    states = _Numbers([step[0] for step in steps] + [step[2] for step in steps])
    actions = _Numbers([step[1] for step in steps])
    table: list[dict[int, list[Any]]] = [defaultdict(list) for _ in states.names]
    for state, action, successor, chance, reward, ends in steps:
        table[states[state]][actions[action]].append([chance, states[successor], reward, ends])
    for row, choices in enumerate(table):
        for move, outcomes in choices.items():
            if abs((total := sum(outcome[0] for outcome in outcomes)) - 1) > _ROUNDED:
                raise ValueError(
                    f"{path}: the probabilities of state {states.names[row]}, action "
                    f"{actions.names[move]} must add up to 1, got {total:.6g}"
                )
            for outcome in outcomes:
                outcome[0] /= total
                outcome[3] |= not table[outcome[1]]
    ended = {len(actions.names): [(1, 0, 0, True)]}
    return Named(MDP.from_gymnasium([each or ended for each in table]), states.names, actions.names)


class _Numbers:
    """Names match in any letter case. Whole numbers keep their order."""

    def __init__(self, names: list[str]) -> None:
        spelled: dict[str, str] = {}
        for name in names:
            spelled.setdefault(self._key(name), name)
        keys = sorted(spelled, key=int) if all(map(str.isdecimal, spelled)) else [*spelled]
        self.names, self._numbers = [spelled[k] for k in keys], {k: n for n, k in enumerate(keys)}

    def __getitem__(self, name: str) -> int:
        return self._numbers[self._key(name)]

    @staticmethod
    def _key(name: str) -> str:
        whole = name.removesuffix(".0")
        return str(int(whole)) if whole.isdecimal() else name.casefold()


def _step(row: Row) -> tuple[str, str, str, float, float, bool]:
    state, action, successor = (required(text_of, row, name) for name in _COLUMNS[:3])
    chance = required(number_of, row, "probability") if key_of(row, "probability") else 1
    if not 0 <= chance <= 1:
        raise ValueError(f"probability must be from 0 to 1, got {chance:g}")
    ends = any(truth_of(row, name) for name in ("terminated", "terminal", "done"))
    return state, action, successor, chance, required(number_of, row, "reward"), ends
