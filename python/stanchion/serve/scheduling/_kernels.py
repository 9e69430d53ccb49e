"""Whole steps, as sums of the kernels' times in LLMServingSim's profiles."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stanchion._options import check_integer, check_number
from stanchion.common.files.fields import count_of, number_of, plain_name, required, text_of
from stanchion.common.files.tables import parse_rows, read_table

Table = NDArray[np.float64]

_BYTES = 2  # of a number on the link
_FEED_FORWARD = re.compile("mlp|ffn|fc[12]|(up|down)_proj")


class Model(NamedTuple):
    """What a profile of kernels does not say."""

    layers: int | None
    gpus: int | None
    hidden_size: int | None
    link_speed: float | None
    link_latency: float


def steps_from_kernels(path: Path, model: Model) -> tuple[Table, float]:
    """The steps, and the share of the experts that a token uses, if there are any."""
    if model.layers is None:
        raise ValueError(f"{path} times single kernels, so the model's layers must be given")
    layers = check_integer("layers", model.layers, 1)
    calls = {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * layers}
    dense = _totals(path, "tokens", calls, layers)
    heads = _totals(_beside(path, "per_sequence"), "sequences", {}, 1)
    columns = ["prefill_chunk", "kv_prefill", "n_decode", "kv_decode", "time_us"]
    steps = numbers_in(_beside(path, "attention"), columns)
    chunk, _, decodes, _, attention = steps.T
    tokens = chunk + decodes
    experts, share = _experts(path, tokens)
    rest = np.interp(tokens, *dense) + np.interp(decodes + (chunk > 0), *heads)
    steps[:, 4] = (layers * (attention + experts) + rest) / 1e6
    steps[:, 4] += 2 * layers * _all_reduce(path, model, tokens)  # after attention, and the MLP
    return steps, share


def _beside(path: Path, name: str) -> Path:
    before, found, after = path.name.rpartition("dense")
    if not found:
        raise ValueError(f"{path} must have 'dense' in its name, for its companions to be found")
    return path.with_name(before + name + after)


def _kernels_in(path: Path) -> list[str]:
    return [
        *parse_rows(
            "kernels", path, lambda row: plain_name(required(text_of, row, "layer")), ["layer"]
        )
    ]


def _totals(path: Path, size: str, calls: dict[str, int], usual: int) -> Table:
    sums: Counter[float] = Counter()
    for name, (count, time) in zip(
        _kernels_in(path), numbers_in(path, [size, "time_us"]), strict=True
    ):
        sums[count] += time * calls.get(name, usual)
    return np.array(sorted(sums.items())).T


def _experts(path: Path, tokens: Table) -> tuple[Table, float]:
    """A layer's microseconds, if tokens choose their experts at random."""
    if not (file := _beside(path, "moe")).exists():
        if not any(map(_FEED_FORWARD.search, _kernels_in(path))):
            raise ValueError(f"{path} times no MLP, so the experts' times must be in {file.name}")
        return 0 * tokens, 0.0
    sizes, active, times = numbers_in(file, ["tokens", "activated_experts", "time_us"]).T
    if sizes.min() != 1 or not active.min():
        raise ValueError(
            f"{file} must have a row for one token, which shows how many experts it uses"
        )
    share, curve = active[sizes == 1].max() / active.max(), []
    for size in np.unique(sizes):
        rows = np.flatnonzero(sizes == size)[active[sizes == size].argsort()]
        curve.append(np.interp(active.max() * (1 - (1 - share) ** size), active[rows], times[rows]))
    return np.interp(tokens, np.unique(sizes), curve), float(share)


def _all_reduce(path: Path, model: Model, tokens: Table) -> Table:
    """Seconds, around a ring."""
    named = re.search(
        r"(?<![a-z])tp[_-]?(\d+)", f"{path.name} {path.resolve().parent.name}".casefold()
    )
    gpus = check_integer("gpus", model.gpus or int(named[1] if named else 1), 1)
    if gpus == 1:
        return 0 * tokens
    if model.hidden_size is None or model.link_speed is None:
        raise ValueError(
            f"{path} is of {gpus} GPUs and holds no time for their link, so hidden_size and "
            "link_speed must be given"
        )
    size = _BYTES * tokens * check_integer("hidden_size", model.hidden_size, 1)
    seconds = size / gpus / (1e9 * check_number("link_speed", model.link_speed, "(0, inf)"))
    return 2 * (gpus - 1) * (seconds + check_number("link_latency", model.link_latency, "[0, 1]"))


def numbers_in(path: Path, names: Sequence[str]) -> Table:
    rows = []
    for place, fields in read_table(path, names):
        try:
            row = {name: count_of(fields, name) for name in names[:-1]}
            row[names[-1]] = number_of(fields, names[-1])
            for name in (names[-1], *(["decode_context"] if row.get("decode_requests") else [])):
                if row[name] is None:
                    raise ValueError(f"{name} is missing")
            rows.append([value or 0.0 for value in row.values()])
            if min(rows[-1]) < 0:
                raise ValueError(f"{names[int(np.argmin(rows[-1]))]} must not be negative")
        except ValueError as error:
            raise ValueError(f"{path}, {place}: {error}") from None
    return np.array(rows)
