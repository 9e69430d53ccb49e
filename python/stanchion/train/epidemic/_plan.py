"""How many peers to pull and how many values to trim, and the draw itself."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln

from stanchion._options import check_integer, check_number

MOST_PEERS = 1023  # with the node's own model, the most that the kernel takes
_MOST_NODES = _MOST_ROUNDS = 10**9


@dataclass(frozen=True)
class Plan:
    """In each of `rounds`, a node pulls `peers` others, and takes up to `trim` to be faulty.

    `plan` finds one. Build one yourself to try other values; `probability` says how safe it is.
    """

    nodes: int
    faulty: int
    rounds: int
    peers: int
    trim: int

    def __post_init__(self) -> None:
        _check_network(self.nodes, self.faulty, self.rounds)
        check_integer("peers", self.peers, 0, min(self.nodes - 1, MOST_PEERS))
        check_integer("trim", self.trim, 0, self.peers // 2)

    @property
    def probability(self) -> float:
        """That no honest node draws more than `trim` faulty peers, in any round."""
        return float(_probabilities(self.nodes, self.faulty, self.rounds, self.peers)[self.trim])

    @property
    def messages_per_round(self) -> int:
        return self.nodes * self.peers


def plan(
    nodes: int, faulty: int, rounds: int, *, confidence: float = 0.99, peers: int | None = None
) -> Plan:
    """The fewest peers, and the least trim, whose `probability` is at least `confidence`.

    Args:
        faulty: The most nodes that lie, crash or stall.
        peers: Pull this many, and find only the trim. More peers average more models.

    Example:
        >>> plan(100, 10, 200)
        Plan(nodes=100, faulty=10, rounds=200, peers=16, trim=8)
    """
    _check_network(nodes, faulty, rounds)
    confidence = check_number("confidence", confidence, "(0, 1]")
    if 2 * faulty >= nodes:
        raise ValueError(
            f"no plan exists: faulty must be under half of the {nodes:,} nodes, got {faulty:,}"
        )

    def with_peers(count: int) -> Plan | None:
        trim = min(count, faulty)
        if confidence < 1:  # a probability that rounds to 1 is no certainty
            trim = int(np.argmax(_probabilities(nodes, faulty, rounds, count) >= confidence))
        return Plan(nodes, faulty, rounds, count, trim) if 2 * trim <= count else None

    most = min(nodes - 1, MOST_PEERS)
    if peers is not None and (given := with_peers(check_integer("peers", peers, 1, most))):
        return given
    # One more peer can be less safe, so there is no bisecting.
    least = next(filter(None, map(with_peers, range((peers or 0) + 1, most + 1))), None)
    if least is None:
        raise ValueError(
            f"no plan exists: with {faulty:,} of {nodes:,} nodes faulty, a confidence of "
            f"{confidence} over {rounds:,} rounds needs more than {most:,} peers"
        )
    if peers is not None:
        raise ValueError(
            f"no plan exists with {peers} peers: a majority of some pull is too likely to be "
            f"faulty. The next number that works is {least.peers}"
        )
    return least


def draw_peers(plan: Plan, seed: int, index: int, number: int) -> NDArray[np.int64]:
    """Whom node `index` pulls in round `number`."""
    others = np.random.default_rng([index, number, 0, seed]).choice(
        plan.nodes - 1, plan.peers, replace=False
    )
    return np.sort(others + (others >= index)).astype(np.int64)


def _check_network(nodes: int, faulty: int, rounds: int) -> None:
    check_integer("faulty", faulty, 0, check_integer("nodes", nodes, 2, _MOST_NODES) - 1)
    check_integer("rounds", rounds, 1, _MOST_ROUNDS)


def _probabilities(nodes: int, faulty: int, rounds: int, peers: int) -> NDArray[np.float64]:
    """For each trim from 0 to `peers`. The faulty peers in one pull are hypergeometric."""

    def log_choose(count: int, chosen: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(-np.log1p(count) - betaln(count - chosen + 1, chosen + 1))

    honest = nodes - 1 - faulty
    met = np.arange(max(0, peers - honest), min(peers, faulty) + 1)
    logs = log_choose(faulty, met) + log_choose(honest, peers - met)
    chances = np.zeros(peers + 2)
    chances[met] = np.exp(logs - logs.max())
    tails = np.cumsum(chances[::-1])[::-1]
    with np.errstate(divide="ignore"):
        return np.asarray(
            np.exp((nodes - faulty) * float(rounds) * np.log1p(-tails[1:] / tails[0]))
        )
