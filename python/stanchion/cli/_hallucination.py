"""`stanchion detect`, and `stanchion hallucination` for what follows it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from stanchion.audit import hallucination
from stanchion.audit.hallucination import Detector
from stanchion.cli import _hallucination_report as report
from stanchion.cli._cluster import Cpus, Gpus, Ray, Workers, cluster_at
from stanchion.cli._outputs import claim_output
from stanchion.cli._servers import ApiKeyVariable, Concurrency, ExtraBody, Retries, model_at
from stanchion.cli._terminal import (
    Device,
    DeviceMap,
    Dtype,
    JsonFlag,
    Overwrite,
    print_json,
    printable,
)

group = typer.Typer(
    no_args_is_help=True, help="Read, evaluate and calibrate the output of `detect`."
)

Scored = Annotated[
    Path, Argument(help="The output of `detect` with labels, or the labels from a report.")
]
Signals = Annotated[
    str | None, Option(help="Numeric fields, separated by commas. [default: all the detector's]")
]
ErrorRate = Annotated[
    float | None, Option(help="Flag answers until at most this share of the rest is wrong.")
]
Show = Annotated[int, Option(min=0, help="How many of the most doubtful rows to print.")]
FoldSeed = Annotated[int, Option(help="For the cross-validation.")]


def detect(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="INPUT...",
            help="A log of conversations, or a table with `question`, `response` and `context`. "
            "For an OpenAI batch, its input and its output.",
        ),
    ],
    output: Annotated[Path, Option(help="The .jsonl or .csv file to write, or to resume.")],
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME=FIELD", help="Where your rows keep it, as in response=result.text."),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help="The name or folder of the model that draws samples, or reads given ones. "
            "[default: HuggingFaceTB/SmolLM2-360M-Instruct, or none with --fast]"
        ),
    ] = None,
    fast: Annotated[
        bool, Option("--fast", help="Find the risk from words alone. Needs no model or torch.")
    ] = False,
    samples: Annotated[
        int | None,
        Option(help="Answers to draw. [default: 10, or none for a response that has a context]"),
    ] = None,
    temperature: Annotated[float | None, Option(help="For drawing. [default: 1]")] = None,
    top_p: Annotated[float | None, Option(help="For drawing. [default: 1]")] = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest answer drawn. [default: 64, except in a log]")
    ] = None,
    instruction: Annotated[
        str | None,
        Option(help="Text before each question; '' for none. [default: asks for a short answer]"),
    ] = None,
    layer: Annotated[int | None, Option(help="The layer to read. [default: the middle]")] = None,
    nli_model: Annotated[str | None, Option(help="An NLI model, for semantic entropy.")] = None,
    calibration: Annotated[
        Path | None, Option(help="Adds `p_wrong`, and brings the settings that it was fitted with.")
    ] = None,
    error_rate: ErrorRate = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="Draw answers from this OpenAI-compatible API.")
    ] = None,
    server_model: Annotated[str | None, Option(help="The model's name on the server.")] = None,
    api_key_variable: ApiKeyVariable = "OPENAI_API_KEY",
    concurrency: Concurrency = 4,
    retries: Retries = 5,
    extra_body: ExtraBody = "{}",
    seed: Annotated[int, Option(help="Decides the samples.")] = 0,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    ray: Ray = None,
    workers: Workers = None,
    cpus: Cpus = 1,
    gpus: Gpus = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard an earlier output.")] = False,
    show: Show = 20,
    as_json: JsonFlag = False,
) -> None:
    """Check answers against their context and against other samples."""
    fitted = hallucination.Calibration.load(calibration) if calibration else None
    if server and fitted:
        server_model = server_model or fitted.settings.get("server_model")
    if bool(server) != bool(server_model):
        raise ValueError("--server and --server-model must be given together")
    chat_server: Any = (
        model_at(server_model, server, api_key_variable, concurrency, retries, extra_body)
        if server_model
        else None
    )
    build = partial(
        Detector,
        model,
        fast=fast,
        server=chat_server,
        samples=samples,
        temperature=temperature,
        top_p=top_p,
        max_tokens=max_tokens,
        instruction=instruction,
        layer=layer,
        nli_model=nli_model,
        calibration=fitted,
        error_rate=error_rate,
        seed=seed,
        device=device,
        device_map=device_map,
        dtype=dtype,
    )
    cluster = cluster_at(ray, workers, cpus, gpus)
    summary = hallucination.score_file_on(
        cluster,
        build,
        sources,
        output,
        columns=_columns(column or []),
        overwrite=overwrite,
        progress=True,
    )
    report.print_run(output, summary, show, as_json=as_json)
    if summary.failed:
        report.print_failures(output, summary)
        raise typer.Exit(1)


@group.command()
def evaluate(
    scored: Scored,
    signals: Signals = None,
    against: Annotated[
        str | None, Option(help="The signal to compare the others with. [default: the first]")
    ] = None,
    seed: FoldSeed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Measure how well each signal finds the wrong answers."""
    evaluation = hallucination.evaluate(scored, signals=_names(signals), seed=seed)
    names = list(evaluation.signals)
    if against is not None and against not in names:
        raise ValueError(f"--against must be one of {', '.join(names)}, got {against!r}")
    if as_json:
        print_json(asdict(evaluation))
    else:
        report.print_evaluation(evaluation, against or names[0])


@group.command()
def calibrate(
    scored: Scored,
    output: Annotated[Path, Option(help="The .safetensors file to write.")],
    signals: Signals = None,
    seed: FoldSeed = 0,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Fit the probability that an answer is wrong, for `detect --calibration`."""
    claim_output(output, scored, overwrite=overwrite)
    calibration = hallucination.Calibration.fit(scored, signals=_names(signals), seed=seed)
    calibration.save(output)
    report.print_calibration(calibration, output, as_json=as_json)


@group.command()
def apply(
    scored: Annotated[Path, Argument(help="The output of `detect`.")],
    calibration: Annotated[Path, Option(help="From `hallucination calibrate`.")],
    output: Annotated[Path, Option(help="The .jsonl or .csv file to write.")],
    error_rate: ErrorRate = None,
    overwrite: Overwrite = False,
    show: Show = 20,
    as_json: JsonFlag = False,
) -> None:
    """Add `p_wrong` and `flagged` to rows that are already scored. No model runs."""
    claim_output(output, scored, calibration, overwrite=overwrite)
    fitted = hallucination.Calibration.load(calibration)
    summary = fitted.apply_file(scored, output, error_rate=error_rate)
    report.print_run(output, summary, show, as_json=as_json)


@group.command("report")
def write_report(
    scores: Annotated[Path, Argument(help="The output of `detect`.")],
    output: Annotated[Path, Option(help="The .html file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write one page on which to read, search and label the answers."""
    claim_output(output, scores, overwrite=overwrite)
    rows = hallucination.write_report(scores, output)
    print(f"Wrote {rows:,} answers to {printable(output)}. Open it in a browser.")


def _columns(pairs: list[str]) -> dict[str, str]:
    columns = {name: field for name, mark, field in (p.partition("=") for p in pairs) if mark}
    if len(columns) < len(pairs):
        raise ValueError(f"each --column must be NAME=FIELD, with a name of its own, got {pairs}")
    return columns


def _names(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()
