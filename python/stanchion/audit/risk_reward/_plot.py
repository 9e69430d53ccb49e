"""The frontier of occupations, and the tasks around the sweet spot."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from stanchion.audit.risk_reward._frontier import THRESHOLDS, Frontier
from stanchion.common.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SOURCES = {"human": "rated by people", "model": "model-labelled"}
_MOST_LISTED = 12


def draw_frontiers(panels: dict[str, Frontier]) -> "Figure":
    figure = new_figure(13, 4.8 * len(panels))
    rows = figure.subplots(len(panels), 2, squeeze=False)
    for (left, right), (kind, frontier) in zip(rows, panels.items(), strict=True):
        _draw_occupations(left, frontier)
        _draw_tasks(right, frontier)
        left.set(title=f"Occupations, {_SOURCES[kind]}", xlabel="risk", ylabel="reward")
        right.set(title=f"Tasks, {_SOURCES[kind]}", xlabel="risk", ylabel="reward")
    return figure


def _draw_occupations(axes: Any, frontier: Frontier) -> None:
    everyone = frontier.occupations
    best = sorted((each for each in everyone if each.is_pareto), key=lambda each: each.risk)
    axes.plot([o.risk for o in everyone], [o.reward for o in everyone], "o", color="grey")
    risks, rewards = [o.risk for o in best], [o.reward for o in best]
    axes.step(risks, rewards, "o-", where="post", color="C0", label="Pareto set")
    # Titles are too long to stand beside the points.
    listed = [*dict.fromkeys(best[: _MOST_LISTED - 3] + everyone[::-1])][:_MOST_LISTED]
    numbers: dict[tuple[float, float], list[str]] = {}
    for number, each in enumerate(listed, 1):
        numbers.setdefault((round(each.risk, 2), round(each.reward, 2)), []).append(str(number))
        axes.plot([], [], " ", label=f"{number}  {literal(each.title or each.code, 36)}")
    for place, shown in numbers.items():
        axes.annotate(", ".join(shown), place, (4, 4), textcoords="offset points", size=8)
    axes.margins(0.12)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def _draw_tasks(axes: Any, frontier: Frontier) -> None:
    low, high = THRESHOLDS
    axes.fill_between([low, high], high, 5.4, color="C2", alpha=0.25, linewidth=0)
    axes.fill_between([0.6, low], high, 5.4, color="C2", alpha=0.1, linewidth=0)
    axes.text((low + high) / 2, 5.35, "sweet spot", ha="center", va="top", size=9)
    axes.text((0.6 + low) / 2, 5.35, "better still", ha="center", va="top", size=9)
    counts = Counter((round(each.risk, 2), round(each.reward, 2)) for each in frontier.tasks)
    if counts:
        scale = 400 / max(*counts.values(), 10)
        sizes = [scale * count for count in counts.values()]
        axes.scatter(*zip(*counts, strict=True), s=sizes, alpha=0.7, linewidths=0)
    for threshold in THRESHOLDS:
        axes.axhline(threshold, color="grey", linewidth=0.5)
        axes.axvline(threshold, color="grey", linewidth=0.5)
    axes.text(5.35, 0.65, "area shows the number of tasks", ha="right", size=8, color="grey")
    axes.set(xlim=(0.6, 5.4), ylim=(0.6, 5.4), xticks=range(1, 6), yticks=range(1, 6))
