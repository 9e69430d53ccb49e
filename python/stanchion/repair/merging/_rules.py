"""The ways to merge one tensor. Each keeps a few parts, to which a task's change is joined."""

import zlib
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from stanchion.repair.merging import _restoration
from stanchion.repair.merging._components import Components, allocate, orthogonalised, refined
from stanchion.repair.merging._tasks import Change

Method = Literal["gs3r", "sum", "mean", "ties", "dare", "iso-c"]
Parts = dict[str, Tensor]  # by what follows the piece's name in the state

DENSITIES = {"ties": 0.2, "dare": 0.5}


@dataclass(frozen=True)
class Rule:
    """`names` and `weights` are of all tasks, in the order of arrival. The last is being added."""

    suffixes: ClassVar[tuple[str, ...]] = ("",)
    piece: str
    names: list[str]
    weights: list[float]
    device: torch.device

    def joined(self, parts: Parts, change: Change) -> Parts:
        return {"": self.weights[-1] * self._term(change) + parts.get("", 0)}

    def update(self, parts: Parts) -> Tensor:
        raise NotImplementedError

    def _term(self, change: Change) -> Tensor:
        return change.whole()

    def _by_name(self, owners: list[int]) -> list[int]:
        """Sums in this order give the same bits, however the tasks arrived."""
        return sorted(owners, key=lambda owner: self.names[owner % len(self.names)])


@dataclass(frozen=True)
class Sum(Rule):
    divisor: float = 1

    def update(self, parts: Parts) -> Tensor:
        return parts[""] / self.divisor


@dataclass(frozen=True)
class Dropped(Sum):
    """DARE: a random share of each task's entries, scaled up to keep their expectation."""

    density: float = 1
    seed: str = ""  # the same for tied tensors

    def _term(self, change: Change) -> Tensor:
        whole, seed = change.whole(), zlib.crc32(f"{self.names[-1]}/{self.seed}".encode())
        is_kept = torch.rand(whole.shape, generator=torch.Generator().manual_seed(seed))
        return whole * (is_kept < self.density) / self.density


@dataclass(frozen=True)
class Isotropic(Rule):
    """Iso-C: the sum, with each of its singular values set to their mean."""

    def update(self, parts: Parts) -> Tensor:
        total = parts[""].to(self.device)
        left, values, right = Components.of(total, min(total.shape))
        return Components(left, values.mean().expand_as(values), right).product()


@dataclass(frozen=True)
class Trimmed(Rule):
    """TIES: of each task's largest entries, the mean of those that have the sign of their sum."""

    suffixes = ("/kept", "/marks", "/owners")
    density: float
    shape: tuple[int, ...]

    def joined(self, parts: Parts, change: Change) -> Parts:
        values = change.whole().flatten().numpy()
        sizes, count = np.abs(values), max(1, int(self.density * len(values)))
        least = np.partition(sizes, -count)[-count]
        is_kept = sizes > least
        if least:  # changes in half precision are often equal
            equal = np.flatnonzero(sizes == least)
            is_kept[equal[np.linspace(0, len(equal) - 1, count - is_kept.sum(), dtype=int)]] = True
        new = values[is_kept], np.packbits(is_kept)[None], np.array([len(self.names) - 1])
        return {
            name: torch.cat([parts[name], part]) if parts else part
            for name, part in zip(self.suffixes, map(torch.from_numpy, new), strict=True)
        }

    def update(self, parts: Parts) -> Tensor:
        kept, size, tasks, first = parts["/kept"].numpy(), int(np.prod(self.shape)), {}, 0
        for owner, marks in zip(parts["/owners"].tolist(), parts["/marks"].numpy(), strict=True):
            count = int(np.bitwise_count(marks).sum())
            tasks[owner], first = (marks, kept[first : first + count]), first + count

        def entries() -> Any:
            for owner in self._by_name([*tasks]):
                marks, values = tasks[owner]
                yield np.flatnonzero(np.unpackbits(marks)), values, self.weights[owner]

        signs, total, weights = np.zeros((3, size), kept.dtype)
        for places, values, weight in entries():
            signs[places] += weight * values
        for places, values, weight in entries():
            agrees = (values > 0) == (signs[places] >= 0)
            total[places] += weight * values * agrees
            weights[places] += weight * agrees
        return torch.from_numpy(np.divide(total, weights, total, where=weights > 0)).view(
            self.shape
        )


@dataclass(frozen=True)
class Shared(Rule):
    """GS3R: an equal share of the singular components for each task, made orthogonal.

    A matrix that one task alone has changed is kept whole, which is exact and takes no time.
    """

    suffixes = ("/update", "/owners", "/left", "/values", "/right", "/whole", "/noise")
    rank: int
    is_restored: bool  # whether it keeps the update, as the paper does
    is_transposed: bool
    refine_steps: int = 0
    refine_rate: float = 0

    def joined(self, parts: Parts, change: Change) -> Parts:
        owner, (first, *rest) = len(self.names) - 1, change.factors
        if not (parts or rest or self.is_restored or self.rank < min(first.shape)):
            noise = torch.tensor([change.noise], dtype=torch.float64)
            return {"/whole": first, "/noise": noise, "/owners": torch.tensor([owner])}
        tasks = self._tasks(parts, -(-self.rank // 2))
        if len(tasks) >= self.rank:
            raise ValueError(
                f"{self.piece} has rank {self.rank}, so no more tasks can share it; begin anew, "
                "with it in average"
            )
        most = -(-self.rank // (len(tasks) + 1))
        if not len((new := self._components(change, most)).values):
            return parts
        if self.is_restored:
            tasks[owner] = new.times(self.weights[-1])
            try:
                state = _restoration.flush(allocate([*tasks.values()], self.rank))
            except ValueError as error:
                raise ValueError(f"{self.piece} needs keep='components': {error}") from None
            return {f"/{name}": part for name, part in state.items()}
        # Rounding the share up keeps every component that could later win a spare place.
        kept = {k: t.at(slice(most)).to(torch.float32) for k, t in (tasks | {owner: new}).items()}
        owners = torch.tensor(
            [k for k, task in kept.items() for _ in task.values], dtype=torch.long
        )
        stack = Components.stacked([*kept.values()])._asdict() | {"owners": owners}
        return {f"/{name}": part for name, part in stack.items()}

    def update(self, parts: Parts) -> Tensor:
        if "/whole" in parts:
            return parts["/whole"] * self.weights[int(parts["/owners"])]
        if "/update" in parts and not self.refine_steps:
            return orthogonalised(_restoration.restore(_unmarked(parts)).to(self.device))
        found = self._tasks(parts, self.rank)
        weighted = [
            found[k].times(self.weights[k] if k >= 0 else 1) for k in self._by_name([*found])
        ]
        tasks = [task.to(self.device) for task in allocate(weighted, self.rank)]
        if len(tasks) == 1:
            return tasks[0].product()
        if not self.refine_steps:
            return orthogonalised(Components.stacked(tasks))
        if not self.is_transposed:
            return refined(tasks, self.refine_steps, self.refine_rate)
        turned = [Components(*task[::-1]) for task in tasks]
        return refined(turned, self.refine_steps, self.refine_rate).T

    def _components(self, change: Change, most: int) -> Components:
        first, *rest = (factor.to(self.device) for factor in change.factors)
        if rest:
            return Components.of_product(first, rest[0], most).to("cpu")
        # Always as many, or the rounding would depend on how many tasks came before.
        count = max(most, self.rank if self.rank < min(first.shape) else -(-self.rank // 2))
        found = Components.of(first.double() if self.is_restored else first, count, change.noise)
        return found.at(slice(most)).to("cpu")

    def _tasks(self, parts: Parts, most: int) -> dict[int, Components]:
        """By their numbers. Tasks restored from weights have lost theirs, and get negative ones."""
        if "/whole" in parts:
            found = self._components(Change((parts["/whole"],), float(parts["/noise"])), most)
            return {int(parts["/owners"]): found} if len(found.values) else {}
        if "/update" in parts:
            restored = _restoration.restore(_unmarked(parts))
            return {~k: task for k, task in enumerate(_restoration.separate(restored))}
        if not parts:
            return {}
        stack = Components(*(parts[f"/{name}"] for name in Components._fields))
        return {k: stack.at(parts["/owners"] == k) for k in parts["/owners"].unique().tolist()}


def _unmarked(parts: Parts) -> Parts:
    return {name[1:]: part for name, part in parts.items()}
