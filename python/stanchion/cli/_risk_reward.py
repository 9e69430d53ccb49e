"""`stanchion risk-reward`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from stanchion.cli._outputs import claim_output
from stanchion.cli._servers import (
    ApiKeyVariable,
    Cache,
    Concurrency,
    ExtraBody,
    Retries,
    Server,
    cache_beside,
    model_at,
)
from stanchion.cli._terminal import (
    Device,
    DeviceMap,
    JsonFlag,
    Overwrite,
    console,
    figure_text,
    interval,
    new_table,
    print_json,
    printable,
)
from stanchion.common.figures import save_figure
from stanchion.common.files.outputs import FIGURES, TABLES, check_output

if TYPE_CHECKING:
    from stanchion.audit.risk_reward import Analysis, Frontier

group = typer.Typer(
    help="Rate what language models save and risk in occupations' tasks.", no_args_is_help=True
)

Statements = Annotated[Path, Argument(help="O*NET's Task Statements, as text or Excel.")]
Occupations = Annotated[
    list[str] | None,
    Option("--occupation", help="How the codes begin, such as 15-12. Repeatable. [default: all]"),
]
_TITLES = {
    "human": "Rated by people",
    "model": "Model-labelled: opinions, and from a small model only illustrative",
}


@group.command()
def rate(
    statements: Statements,
    model: Annotated[list[str], Option(help="A rater's name or folder. Repeatable.")],
    output: Annotated[Path, Option(help="For the ratings: .jsonl or .csv.")],
    occupations: Occupations = None,
    server: Server = None,
    api_key_variable: ApiKeyVariable = "OPENAI_API_KEY",
    concurrency: Concurrency = 4,
    retries: Retries = 5,
    extra_body: ExtraBody = "{}",
    max_tokens: Annotated[int, Option(help="A rater's longest reply.")] = 96,
    cache: Cache = None,
    device: Device = None,
    device_map: DeviceMap = None,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Ask models for the reward and the risks of each task."""
    from stanchion.audit import risk_reward

    check_output(cache := cache or cache_beside(output), statements, overwrite=True)
    claim_output(output, statements, cache, overwrite=overwrite, suffixes=TABLES)
    tasks = risk_reward.read_tasks(statements, occupations=occupations or ())
    raters = {
        name: model_at(name, server, api_key_variable, concurrency, retries, extra_body)
        for name in model
    }
    ratings = risk_reward.rate(
        tasks,
        raters,
        cache=cache,
        max_tokens=max_tokens,
        device=device,
        device_map=device_map,
        progress=True,
    )
    risk_reward.write_ratings(ratings, output)
    failed = sum(rating.reward is None or rating.risk is None for rating in ratings)
    if as_json:
        print_json(
            {"ratings": len(ratings), "tasks": len(tasks), "unscored": failed, "output": output}
        )
        return
    console().print(
        f"{len(ratings):,} model-labelled ratings of {len(tasks):,} tasks are in "
        f"{printable(output)}. Unscored: {failed:,}.",
        soft_wrap=True,
    )


@group.command()
def analyze(
    statements: Statements,
    ratings: Annotated[list[Path], Argument(help="From `risk-reward rate`, or people's.")],
    importance: Annotated[Path | None, Option(help="O*NET's Task Ratings.")] = None,
    weighting: Annotated[
        Literal["importance", "type", "equal"], Option(help="Of an occupation's tasks.")
    ] = "importance",
    usage: Annotated[Path | None, Option(help="The Economic Index: task_name and pct.")] = None,
    wording: Annotated[
        Path | None, Option(help="The Task Statements that the index was made with.")
    ] = None,
    occupations: Occupations = None,
    risk_weight: Annotated[float, Option(help="The net score is reward less this × risk.")] = 1.0,
    figure: Annotated[Path | None, Option(help="For the plot: .png, .svg or .pdf.")] = None,
    resamples: Annotated[int, Option(help="For the intervals; 0 for none.")] = 1000,
    seed: int = 0,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Score occupations, and report agreement, jaggedness and the sweet spot."""
    from stanchion.audit import risk_reward

    if figure:
        inputs = statements, importance, usage, wording, *ratings
        claim_output(figure, *inputs, overwrite=overwrite, suffixes=FIGURES)
    if wording and not usage:
        raise ValueError("--wording needs --usage")
    tasks = risk_reward.read_tasks(statements, importance, occupations=occupations or ())
    earlier = risk_reward.read_tasks(wording) if wording else []
    every = risk_reward.read_tasks(statements) if usage and occupations else []
    found = risk_reward.analyze(
        tasks,
        [rating for path in ratings for rating in risk_reward.read_ratings(path)],
        usage=risk_reward.join_usage(tasks, usage, wording=earlier, among=every) if usage else None,
        weighting=weighting,
        risk_weight=risk_weight,
        resamples=resamples,
        seed=seed,
    )
    if figure:
        save_figure(found.plot(), figure)
    if as_json:
        print_json(asdict(found))
        return
    for kind, frontier in found.panels.items():
        _print_panel(_TITLES[kind], frontier)
    _print_raters(found)
    notes = [""]
    if found.imputed_weights:
        notes.append(
            f"{found.imputed_weights:,} of {len(tasks):,} tasks have no {weighting}, and take the "
            "mean weight of their occupation."
        )
    if found.unmatched_usage is not None:
        notes.append(
            f"{found.unmatched_usage:.1%} of all usage matches none of these tasks. A task that is "
            "not in the index may still be in use."
        )
    console().print("\n".join(notes), soft_wrap=True)


def _print_panel(title: str, frontier: "Frontier") -> None:
    numbers: tuple[str, ...] = "Reward", "Risk", "Net", "Rated", "In index"
    table = new_table("Occupation", *numbers, "Pareto", "Riskiest task", numeric=numbers)
    for each in frontier.occupations:
        table.add_row(
            printable(each.title or each.code, 30),
            *(f"{value:.2f}" for value in (each.reward, each.risk, each.net)),
            f"{each.rated_tasks}/{each.tasks}",
            "–" if each.tasks_in_index is None else str(each.tasks_in_index),
            "yes" * each.is_pareto,
            printable(each.riskiest_task, 22),
        )
    numbers = "Tasks", "at ∓0.25", "Matched usage", "at ∓0.25"
    bands = new_table("Reward", "Risk", *numbers, "", numeric=numbers)
    names = {("high", "medium"): "sweet spot", ("high", "low"): "better still"}
    for band in reversed(frontier.bands):
        cells = []
        for shares in (band.task_shares, band.usage_shares):
            usual, *shifted = [figure_text(s, ".1%") for s in shares or ()] or ["–"]
            cells += [usual, ", ".join(shifted)]
        bands.add_row(band.reward, band.risk, *cells, names.get((band.reward, band.risk), ""))
    jaggedness = f"Jaggedness, sd(risk)/sd(reward): {interval(frontier.jaggedness, '.2f')}"
    console().print(title, "", table, bands, jaggedness, "", sep="\n")


def _print_raters(found: "Analysis") -> None:
    numbers: tuple[str, ...] = "Ratings", "Unscored", "Reward", "Risk", "Sweet spot", "Jaggedness"
    table = new_table("Rater", "Kind", *numbers, numeric=numbers)
    for name, rater in found.raters.items():
        own = rater.frontier
        means = ([getattr(task, axis) for task in own.tasks] for axis in ("reward", "risk"))
        table.add_row(
            printable(name, 40),
            rater.kind,
            f"{rater.ratings:,}",
            f"{rater.unscored:,}",
            *(f"{sum(values) / len(values):.2f}" if values else "–" for values in means),
            figure_text(own.sweet_spot.task_shares[0], ".1%"),
            interval(own.jaggedness, ".2f"),
        )
    numbers = "Alpha", "Equal", "Within one", "Tasks"
    pairs = new_table("Agreement", "On", *numbers, numeric=numbers)
    names = {"human": "among people", "model": "among models", "between": "people with models"}
    for who, axes in found.agreement.items():
        for axis, each in axes.items():
            shares = (figure_text(value, ".1%") for value in (each.exact, each.within_one))
            pairs.add_row(
                names[who], axis, figure_text(each.alpha, ".2f"), *shares, f"{each.tasks:,}"
            )
    console().print(table, pairs, sep="\n")
