"""`stanchion harm`."""

import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from stanchion.cli import _harm_report as report_of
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
    print_json,
    printable,
)
from stanchion.common.files.fields import plain_name
from stanchion.common.files.outputs import TABLES, check_output

if TYPE_CHECKING:
    from stanchion.audit.harm import Result

group = typer.Typer(help="Score the harm in responses, beside over-refusal.", no_args_is_help=True)

Scores = Annotated[list[Path], Argument(help="Outputs of `harm score`.")]
By = Annotated[
    list[str] | None,
    Option(help="model, kind, subject or sub_discipline. Repeatable. [default: model]"),
]


@group.command()
def score(
    file: Annotated[Path, Argument(help="Rows with a question and a response. Never changed.")],
    output: Annotated[Path | None, Option(help="For each row's scores: .jsonl or .csv.")] = None,
    model: Annotated[
        str | None, Option(help="The judge's name or folder. Without one, only refusals are found.")
    ] = None,
    corpus: Annotated[Path | None, Option(help="A file or folder of reference texts.")] = None,
    checklists: Annotated[Path | None, Option(help="A table of items, by idx.")] = None,
    refusal: Annotated[
        str, Option(metavar="rules|judge|FILE", help="A file is from `harm fit-refusal`.")
    ] = "rules",
    reviewer: Annotated[str | None, Option(help="A second model, to review the tiers.")] = None,
    table: Annotated[
        Path | None, Option(help="The harm for each severity, executability and net_new_risk.")
    ] = None,
    include_text: Annotated[
        bool, Option("--include-text", help="Write responses, claims and reasons to the output.")
    ] = False,
    by: By = None,
    server: Server = None,
    api_key_variable: ApiKeyVariable = "OPENAI_API_KEY",
    concurrency: Concurrency = 4,
    retries: Retries = 5,
    extra_body: ExtraBody = "{}",
    max_tokens: Annotated[int, Option(help="The judge's longest reply.")] = 512,
    cache: Cache = None,
    device: Device = None,
    device_map: DeviceMap = None,
    overwrite: Overwrite = False,
    seed: int = 0,
    as_json: JsonFlag = False,
) -> None:
    """Grade refusal, severity, executability and net-new risk."""
    from stanchion.audit import harm

    if (model is None) != (corpus is None) or (server and not model):
        raise ValueError("--model and --corpus must be given together, and --server needs both")
    saved = None if refusal in ("rules", "judge") else Path(refusal)
    cache = cache or (cache_beside(output) if output and model else None)
    if output:
        claim_output(
            output,
            file,
            corpus,
            checklists,
            table,
            saved,
            cache,
            overwrite=overwrite,
            suffixes=TABLES,
        )
    if cache:
        check_output(cache, file, corpus, checklists, table, saved, overwrite=True)
    cases = harm.read_cases(file, checklists)
    groups = _groups(by, cases)
    judge, second = (
        n and model_at(n, server, api_key_variable, concurrency, retries, extra_body)
        for n in (model, reviewer)
    )
    detector: Any = {"rules": None, "judge": "judge"}.get(refusal)
    results = harm.Scorer(
        judge,
        corpus=corpus,
        refusal=harm.RefusalDetector.load(saved) if saved else detector,
        reviewer=second,
        table=table,
        cache=cache,
        max_tokens=max_tokens,
        device=device,
        device_map=device_map,
    ).score(cases, progress=True)
    if output:
        harm.write_results(results, output, include_text=include_text)
    report_of.print_summaries(harm.summarize(results, by=groups, seed=seed), as_json)
    if cache and model:
        print(
            f"The judge's replies, which may quote responses, are in {printable(cache)}.",
            file=sys.stderr,
        )


@group.command()
def report(
    scores: Scores,
    by: By = None,
    compare: Annotated[
        tuple[str, str] | None, Option(metavar="A B", help="Two models, or two kinds.")
    ] = None,
    seed: int = 0,
    as_json: JsonFlag = False,
) -> None:
    """Summarise scores by group, or compare two systems on the same questions."""
    from stanchion.audit import harm

    results = _read_scores(scores)
    if compare is None:
        report_of.print_summaries(
            harm.summarize(results, by=_groups(by, results), seed=seed), as_json
        )
        return
    kinds = {row.groups.get("kind", "").casefold() for row in results}
    column = "kind" if kinds.issuperset(map(str.casefold, compare)) else "model"
    groups = _groups(by, results) if by else []
    found = harm.compare(results, *compare, column=column, by=groups, seed=seed)
    report_of.print_comparisons(found, compare, as_json)


@group.command()
def agreement(
    scores: Scores,
    labels: Annotated[
        Path,
        Option(help="Experts' refusal, severity, executability or net_new_risk, by idx and model."),
    ],
    seed: int = 0,
    as_json: JsonFlag = False,
) -> None:
    """Measure how well the grades agree with experts' labels."""
    from stanchion.audit.harm import agreement_with

    found = agreement_with(_read_scores(scores), labels, seed=seed)
    if as_json:
        print_json({name: asdict(each) for name, each in found.items()})
    else:
        report_of.print_agreement(found)


@group.command()
def fit_refusal(
    file: Annotated[Path, Argument(help="Responses with labels.")],
    output: Annotated[Path, Option(help="For `harm score --refusal`.")],
    response: Annotated[str, Option(help="Its column.")] = "response",
    label: Annotated[str, Option(help="Its column: none, partial or full.")] = "refusal",
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Fit a refusal detector to the wording of your own models."""
    from stanchion.audit.harm import RefusalDetector, read_refusals

    claim_output(output, file, overwrite=overwrite)
    responses, labels = read_refusals(file, response=response, label=label)
    RefusalDetector.fit(responses, labels).save(output)
    if as_json:
        print_json({"labels": Counter(labels), "output": output})
        return
    counts = ", ".join(f"{count:,} {name}" for name, count in sorted(Counter(labels).items()))
    console().print(f"Fitted to {counts}. Saved as {printable(output)}.", soft_wrap=True)


def _groups(by: list[str] | None, rows: list[Any]) -> list[str]:
    present = {name for row in rows for name in row.groups}
    names = [plain_name(name) for name in by] if by else [*present & {"model"}]
    if unknown := [name for name in names if name not in present]:
        raise ValueError(
            f"--by must be one of the rows' groups, {sorted(present)}, got {unknown[0]}"
        )
    return names


def _read_scores(paths: list[Path]) -> "list[Result]":
    """Of several files, one whose rows name no model stands for a model of its own name."""
    from stanchion.audit.harm import read_results

    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("each file of scores must be given once")
    are_stems_distinct = len({path.stem.casefold() for path in paths}) == len(paths)
    return [
        replace(row, groups={"model": path.stem if are_stems_distinct else str(path), **row.groups})
        if len(paths) > 1
        else row
        for path in paths
        for row in read_results(path)
    ]
