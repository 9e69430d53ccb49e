"""`stanchion schedule`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from stanchion._options import check_number
from stanchion.cli._outputs import claim_output
from stanchion.cli._proxies import (
    DrainSeconds,
    Host,
    MaxBodyBytes,
    Port,
    Timeout,
    Upstream,
    announce,
)
from stanchion.cli._terminal import (
    JsonFlag,
    Overwrite,
    console,
    default_of,
    new_table,
    print_json,
    printable,
)
from stanchion.common.extras import require_extra
from stanchion.common.figures import save_figure
from stanchion.common.files.outputs import FIGURES
from stanchion.serve import scheduling

group = typer.Typer(no_args_is_help=True, help="Order LLM requests, simulated or real.")

TraceFile = Annotated[
    Path,
    Argument(
        metavar="TRACE",
        help="A table with `arrival`, `input_tokens` and `output_tokens`; or a trace of Azure, "
        "BurstGPT or Mooncake.",
    ),
]
HardwareName = Annotated[
    str,
    Option(
        help=f"One of {', '.join(scheduling.Hardware.presets())}; or the output of `schedule fit`."
    ),
]
KvTokens = Annotated[int | None, Option(help="KV memory, in place of the hardware's.")]
Slots = Annotated[int | None, Option(help="Requests at once, in place of the hardware's.")]
Guard = Annotated[
    float, Option(help="Lower values bound the longest wait more tightly; inf for no guard.")
]
_DEFAULT_HARDWARE = "rtx4090-llama3.1-8b"
_GUARD_SECONDS = default_of(scheduling.compare, "guard_seconds")
_POLICIES = default_of(scheduling.compare, "policies")
Eviction = Literal["swap", "recompute"]


@group.command()
def simulate(
    trace: TraceFile,
    policy: Annotated[
        Any, Option(parser=str.casefold, metavar="NAME", help=f"One of {', '.join(_POLICIES)}.")
    ] = "sagesched",
    hardware: HardwareName = _DEFAULT_HARDWARE,
    load: Annotated[
        float | None, Option(help="Scale time to this share of FCFS's capacity, such as 0.9.")
    ] = None,
    eviction: Annotated[
        Eviction | None, Option(help="[default: recompute for fcfs and sjf, and else swap]")
    ] = None,
    kv_tokens: KvTokens = None,
    slots: Slots = None,
    guard_seconds: Guard = _GUARD_SECONDS,
    as_json: JsonFlag = False,
) -> None:
    """Replay a trace on a simulated server."""
    server, requests = _hardware(hardware, kv_tokens, slots), scheduling.Trace.read(trace)
    if load is not None:
        full = scheduling.capacity(requests, server, eviction=eviction or "swap")
        requests = requests.at_rate(check_number("--load", load, "(0, inf)") * full)
    result = scheduling.simulate(
        requests, server, policy=policy, eviction=eviction, guard_seconds=guard_seconds
    ).totals()
    if as_json:
        print_json(result)
        return
    table = new_table("", policy, numeric=(policy,))
    for name, value in list(result.items())[1:]:
        unit = {"ttlt": ", s", "ttft": ", s", "hput": ", output tokens/s"}.get(name[-4:], "")
        table.add_row(
            name.replace("_", " ") + unit,
            f"{value:,}" if isinstance(value, int) else f"{value:,.3f}",
        )
    console().print(table)


@group.command()
def compare(
    trace: TraceFile,
    hardware: HardwareName = _DEFAULT_HARDWARE,
    loads: Annotated[str, Option(help="Shares of FCFS's capacity.")] = "0.5,0.7,0.8,0.9,0.95",
    policy: Annotated[
        list[str] | None, Option(help=f"Of {', '.join(_POLICIES)}; repeatable. [default: all]")
    ] = None,
    eviction: Annotated[Eviction, Option(help="For all the policies.")] = "swap",
    figure: Annotated[Path | None, Option(help="A .png, .svg or .pdf file for the curves.")] = None,
    kv_tokens: KvTokens = None,
    slots: Slots = None,
    guard_seconds: Guard = _GUARD_SECONDS,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Replay a trace under each policy, sped up or slowed down to several loads."""
    try:
        shares = sorted({check_number("load", float(x), "(0, inf)") for x in loads.split(",")})
    except ValueError:
        raise ValueError(f"--loads must be such as 0.5,0.9, got {loads!r}") from None
    if figure is not None:
        require_extra("plots")
        claim_output(figure, trace, overwrite=overwrite, suffixes=FIGURES)
    found = scheduling.compare(
        trace,
        _hardware(hardware, kv_tokens, slots),
        loads=shares,
        policies=[name.casefold() for name in policy or _POLICIES],
        eviction=eviction,
        guard_seconds=guard_seconds,
    )
    if figure is not None:
        save_figure(found.plot(), figure)
    if as_json:
        print_json(asdict(found))
        return
    times = {"Mean, s": "mean_ttlt", "p99, s": "p99_ttlt", "First token, s": "mean_ttft"}
    table = new_table("Load", "Policy", *times, "Preemptions", numeric=(*times, "Preemptions"))
    for row in found.results:
        cells = (f"{row[name]:,.2f}" for name in times.values())
        table.add_row(f"{row['load']:.0%}", row["policy"], *cells, f"{row['preemptions']:,}")
    console().print(table, f"\n100% is {found.capacity:.3g} requests per second.")


@group.command()
def fit(
    profile: Annotated[Path, Argument(help="A table of measured steps; see docs/simulator.md.")],
    kv_tokens: Annotated[int, Option(help="The server's KV memory.")],
    output: Annotated[Path, Option(help="The JSON file to write, for --hardware.")],
    slots: Annotated[int, Option(help="The most requests that run at once.")] = 256,
    step_tokens: Annotated[int, Option(help="The most tokens in a step.")] = 2048,
    layers: Annotated[int | None, Option(help="The model's, for a profile of kernels.")] = None,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Describe your own server, from the times of its steps."""
    claim_output(output, profile, overwrite=overwrite)
    hardware = scheduling.Hardware.fit(
        profile, kv_tokens=kv_tokens, slots=slots, step_tokens=step_tokens, layers=layers
    )
    hardware.save(output)
    if as_json:
        print_json(asdict(hardware))
    else:
        formula = (
            "max({:g} + {:g} n, {:g} + {:g} n) + {:g} K + {:g} P, and {:g} K more with prefill"
        )
        print(f"Seconds per step: {formula.format(*hardware.step)}\nWrote {printable(output)}.")


@group.command()
def gateway(
    upstream: Upstream,
    host: Host = "127.0.0.1",
    port: Port = 8400,
    slots: Annotated[int, Option(help="Requests at the upstream at once: its batch size.")] = 8,
    max_queue: Annotated[int, Option(help="Requests that may wait; more get 429.")] = 1024,
    max_body_bytes: MaxBodyBytes = 4 * 2**20,
    priority: Annotated[
        Literal["vllm", "sglang"] | None,
        Option(help="Also send `priority`, as this engine reads it."),
    ] = None,
    embedder: Annotated[str, Option(help="hashed, minilm, another encoder, or none.")] = "hashed",
    history: Annotated[
        Path | None, Option(help="A .safetensors file, to resume from and to save in.")
    ] = None,
    guard_seconds: Guard = _GUARD_SECONDS,
    timeout: Timeout = 600,
    drain_seconds: DrainSeconds = 60,
) -> None:
    """Hold requests in front of a server, and release the most promising first."""
    scheduling.run_gateway(
        upstream,
        host=host,
        port=port,
        slots=slots,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        priority=priority,
        embedder=None if embedder == "none" else embedder,
        history=history,
        guard_seconds=guard_seconds,
        timeout=timeout,
        drain_seconds=drain_seconds,
        on_ready=announce,
    )


def _hardware(name: str, kv_tokens: int | None, slots: int | None) -> scheduling.Hardware:
    changes: dict[str, Any] = {"kv_tokens": kv_tokens, "slots": slots}
    given = {field: value for field, value in changes.items() if value is not None}
    return replace(scheduling.Hardware.load(name), **given)
