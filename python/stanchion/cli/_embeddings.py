"""`stanchion embeddings`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from stanchion.cli._cluster import Cpus, Ray, Workers, cluster_at
from stanchion.cli._outputs import HELD, claim_output
from stanchion.cli._terminal import (
    JsonFlag,
    Overwrite,
    console,
    interval,
    new_table,
    print_json,
    printable,
)
from stanchion.common.files.fields import required, text_of
from stanchion.common.files.locks import write_lock
from stanchion.common.files.tables import parse_rows

if TYPE_CHECKING:
    from stanchion.serve.embeddings import Evaluation

group = typer.Typer(no_args_is_help=True, help="Upgrade an embedding model, and keep the gallery.")

AdapterFile = Annotated[Path, Argument(metavar="ADAPTER", help="The output of `embeddings fit`.")]
Old = Annotated[Path, Option(help="The old model's embeddings: .npy, .safetensors or .parquet.")]
New = Annotated[Path, Option(help="The new model's, of the same items in the same order.")]
ModelName = Annotated[str | None, Option(help="Its name. [default: the file's `model` metadata]")]
Force = Annotated[bool, Option("--force", help="Go on if embeddings look mismatched.")]
Switch = Annotated[bool | None, Option(help="[default: chosen on held-out pairs]")]


@group.command()
def fit(
    old: Old,
    new: New,
    output: Annotated[Path, Option(help="The adapter's file, in safetensors format.")],
    old_model: ModelName = None,
    new_model: ModelName = None,
    labels: Annotated[
        Path | None, Option(help="A table with each item's `label`, if several share an identity.")
    ] = None,
    center: Switch = None,
    identity_prior: Switch = None,
    whiten: Switch = None,
    residual: Annotated[
        Literal["auto", "none", "ridge", "mlp"], Option(help="A correction to the rotation.")
    ] = "auto",
    seed: Annotated[int, Option(help="Decides which pairs are held out.")] = 0,
    ray: Ray = None,
    workers: Workers = None,
    cpus: Cpus = 1,
    force: Force = False,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Learn the map from the new model's space into the old one's."""
    from stanchion.serve.embeddings import Adapter, model_of

    claim_output(output, old, new, labels, overwrite=overwrite)
    switches = {"center": center, "identity_prior": identity_prior, "whiten": whiten}
    options: dict[str, Any] = {name: "auto" if on is None else on for name, on in switches.items()}
    adapter = Adapter(
        residual=None if residual == "none" else residual,
        old_model=old_model or model_of(old),
        new_model=new_model or model_of(new),
        seed=seed,
        progress=True,
        **options,
    )
    groups = _read_labels(labels) if labels else None
    with _strict(force):
        adapter.fit_files(new, old, groups=groups, cluster=cluster_at(ray, workers, cpus))
    adapter.save(output)
    rigidity = adapter.rigidity_
    needed = adapter.pairs_needed() if rigidity else None
    if as_json:
        answers = {
            "rigidity": rigidity and asdict(rigidity),
            "pairs_needed": needed and asdict(needed),
        }
        print_json({"choice": adapter.choice_, "trials": adapter.trials_, **answers})
        return
    if rigidity and needed:
        score = "Held-out contrast"
        table = new_table("Map", score, numeric=(score,))
        for name, value in adapter.trials_.items():
            table.add_row(name, f"{value:.3f}")
        console().print(table)
        bound = "there is no bound" if needed.bound is None else f"the bound is {needed.bound:,}"
        cosine = interval(rigidity.cosine, ".3f")
        print(
            f"\nA plain rotation reaches a cosine of {cosine}. A free linear map would change "
            f"that by {rigidity.linear_gain:+z.3f}.\nFor an excess squared error of 0.01, the "
            "rotation needs about "
            f"{needed.estimate:,} pairs ({bound}); it had {adapter.n_pairs_:,}."
        )
    print(
        f"Chose: {adapter.choice_}.\nWrote {printable(output)}, which turns queries like "
        f"{printable(new)} into ones like {printable(old)}."
    )


@group.command()
def apply(
    adapter_file: AdapterFile,
    queries: Annotated[Path, Argument(help="The new model's embeddings, or a folder of shards.")],
    output: Annotated[Path, Option(help="For them in the old space, in any of the formats.")],
    old_model: Annotated[str | None, Option(help="The name of the gallery's model.")] = None,
    new_model: ModelName = None,
    documents: Annotated[
        bool, Option("--documents", help="They will join the old gallery, and are no queries.")
    ] = False,
    lengths: Annotated[
        bool, Option("--lengths", help="Restore the old model's, for a search by distance.")
    ] = False,
    ray: Ray = None,
    workers: Workers = None,
    cpus: Cpus = 1,
    force: Force = False,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Map a file of new embeddings into the old space."""
    from stanchion.serve.embeddings import Adapter

    if queries.is_dir():
        HELD.get().enter_context(write_lock(output))
    else:
        claim_output(output, adapter_file, queries, overwrite=overwrite)
    adapter = Adapter.load(adapter_file, old_model=old_model, new_model=new_model)
    adapter.set_params(progress=True)
    with _strict(force):
        rows = adapter.transform_files(
            queries,
            output,
            documents=documents,
            lengths=lengths,
            cluster=cluster_at(ray, workers, cpus),
        )
    if as_json:
        print_json(
            {"rows": rows, "columns": len(adapter.get_feature_names_out()), "output": output}
        )
    else:
        print(f"Wrote {rows:,} {'documents' if documents else 'queries'} to {printable(output)}.")
        if not lengths and abs((usual := adapter.old_length_ or 1) - 1) > 0.01:
            print(
                f"They have length 1, and the old model's {usual:.3g}. "
                "For a search by distance, add --lengths."
            )


@group.command()
def evaluate(
    adapter_file: AdapterFile,
    old: Old,
    new: New,
    labels: Annotated[
        Path | None, Option(help="A table with each query's `label`. [default: the old best match]")
    ] = None,
    gallery: Annotated[
        Path | None, Option(help="Old embeddings to search. [default: the other queries]")
    ] = None,
    gallery_labels: Annotated[Path | None, Option(help="A table like --labels.")] = None,
    k: Annotated[int, Option(help="For recall@k.")] = 10,
    far: Annotated[float, Option(help="The share of impostors that may be accepted.")] = 1e-3,
    threshold: Annotated[float | None, Option(help="Today's, in place of --far.")] = None,
    seed: Annotated[int, Option(min=0, help="For the intervals.")] = 0,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure what the switch would keep, on queries that the adapter has not seen."""
    from stanchion.serve import embeddings

    with _strict(force):
        result = embeddings.evaluate_files(
            embeddings.Adapter.load(adapter_file),
            new,
            old,
            labels=_read_labels(labels) if labels else None,
            gallery=gallery,
            gallery_labels=_read_labels(gallery_labels) if gallery_labels else None,
            k=k,
            far=far,
            threshold=threshold,
            seed=seed,
        )
    if as_json:
        print_json(asdict(result))
    else:
        _print_evaluation(result)


@contextmanager
def _strict(force: bool) -> Iterator[None]:
    """Stops at a mismatch."""
    from stanchion.serve.embeddings import MismatchWarning

    with warnings.catch_warnings():
        warnings.simplefilter("default" if force else "error", MismatchWarning)
        try:
            yield
        except MismatchWarning as warning:
            raise ValueError(f"{warning} (--force goes on)") from None


def _read_labels(path: Path) -> list[str]:
    return list(parse_rows("labels", path, lambda row: required(text_of, row, "label"), ["label"]))


def _print_evaluation(result: "Evaluation") -> None:
    def share(estimate: Any) -> str:
        return interval(estimate, ".1%") if estimate else ""

    headers = ("Rank-1", f"Recall@{result.k}", f"TAR at FAR {result.far:.2g}", "Threshold")
    table = new_table("Queries", *headers, numeric=headers)
    for kind in ("old", "adapted", "unadapted"):
        if row := getattr(result, kind):
            table.add_row(
                kind, *map(share, (row.rank1, row.recall, row.tar)), f"{row.threshold:.3f}"
            )
    console().print(table)
    if result.old.tar is None:
        print("\nWithout labels, the old model's best match counts as the right one.", end="")
    print(
        f"\nOn {result.queries:,} queries, the adapter keeps {share(result.recovery)} of Rank-1. "
        f"{result.certified:.1%} of the matches are certified."
    )
