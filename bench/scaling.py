"""Each kernel's time against the size of its input, as a figure."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace

from matplotlib.ticker import NullLocator

from bench import aggregate, edit, measure, procrustes, scheduler, wasserstein
from bench.contest import Contest, Result, speed_ups, timings
from stanchion.common.figures import new_figure, save_figure

PACKAGES = ("numpy", "POT", "scipy", "torch")
ROUNDS = 3
# A title, what grows, its values, and the contest at each.
CURVES: list[tuple[str, str, list[int], Callable[[int], Contest]]] = [
    (
        "Wasserstein, per pair at width 128",
        "points per cloud",
        [4, 16, 64, 256],
        lambda n: wasserstein.contest(n, 128, 1024 // n),
    ),
    (
        "Procrustes, 2,000 problems",
        "columns",
        [2, 4, 8, 16, 32, 64],
        lambda d: procrustes.contest(2000, 4 * d, d),
    ),
    ("Gittins index, 5,000 requests", "samples", [8, 32, 128, 512, 2048], scheduler.contest),
    (
        "Aggregation with NNM, 100,000 columns",
        "rows",
        [8, 16, 32, 64, 128],
        lambda n: aggregate.contest(aggregate.NNM, n, 100_000, (n - 1) // 3),
    ),
    (
        "One edit, float64",
        "input features",
        [256, 512, 1024, 2048, 4096, 8192],
        lambda d: edit.contest(d, d // 4, "float64", 1, 10),
    ),
    (
        "Edits in blocks, per edit at 3072 → 768",
        "edits per call",
        [1, 4, 16, 64, 256, 1024],
        lambda keys: edit.contest(3072, 768, "float64", keys, max(1, 32 // keys), floor=False),
    ),
]


def run(options: Namespace) -> Iterator[Result]:
    figure = new_figure(12, 7)
    for axes, (title, label, sizes, make) in zip(figure.subplots(2, 3).flat, CURVES, strict=True):
        points = [_point(make(size)) for size in sizes]
        yield from points
        lines = {
            "Stanchion": ("o-", [p.seconds["ours"][1] for p in points]),
            "Fastest peer": ("s-", [min(p.seconds[n][1] for n in p.speed_ups) for p in points]),
        }
        if "floor" in points[0].seconds:
            lines["Floor"] = ("k:", [p.seconds["floor"][1] for p in points])
        for name, (style, seconds) in lines.items():
            axes.loglog(sizes, seconds, style, label=name)
        axes.set(title=title, xlabel=label, ylabel="seconds")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save_figure(figure, options.output / "scaling.png")


def _point(contest: Contest) -> Result:
    seconds, _ = timings(replace(contest, rounds=ROUNDS))
    return Result(
        job=contest.job,
        size=contest.size,
        unit=contest.unit,
        seconds=measure.quartiles(seconds),
        speed_ups=speed_ups(seconds),
    )
