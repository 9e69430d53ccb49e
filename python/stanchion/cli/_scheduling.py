"""`stanchion schedule`."""

from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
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
    announce,
)
from stanchion.cli._servers import ApiKeyVariable
from stanchion.cli._terminal import (
    JsonFlag,
    Overwrite,
    console,
    default_of,
    interval,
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
    float | None,
    Option(
        help="Lower values bound the longest wait more tightly; inf for no guard. "
        "[default: follows the service times]"
    ),
]
_DEFAULT_HARDWARE = "rtx4090-llama3.1-8b"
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
    guard_seconds: Guard = None,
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
    guard_seconds: Guard = None,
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
    gpus: Annotated[
        int | None, Option(help="That share each layer. [default: as in the name, such as tp2]")
    ] = None,
    hidden_size: Annotated[int | None, Option(help="The model's, for several GPUs.")] = None,
    link_speed: Annotated[float | None, Option(help="Between the GPUs, in GB a second.")] = None,
    link_latency: Annotated[float, Option(help="Of that link, in seconds.")] = 20e-6,
    overwrite: Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Describe your own server, from the times of its steps."""
    claim_output(output, profile, overwrite=overwrite)
    hardware = scheduling.Hardware.fit(
        profile,
        kv_tokens=kv_tokens,
        slots=slots,
        step_tokens=step_tokens,
        layers=layers,
        gpus=gpus,
        hidden_size=hidden_size,
        link_speed=link_speed,
        link_latency=link_latency,
    )
    hardware.save(output)
    if as_json:
        print_json(asdict(hardware))
    else:
        formula = (
            "max({:g} + {:g} n, {:g} + {:g} n) + {:g} K + {:g} P, and {:g} K more with prefill"
        )
        experts = "; and {:g} (1 - (1 - {:g})^n) for the experts".format(*hardware.experts)
        formula = formula.format(*hardware.step) + experts * bool(hardware.experts[0])
        print(f"Seconds per step: {formula}\nWrote {printable(output)}.")


@group.command()
def gateway(
    upstream: Annotated[
        list[str],
        Option(metavar="URL", help="A server. Repeat it for several that have the same models."),
    ],
    host: Host = "127.0.0.1",
    port: Port = 8400,
    slots: Annotated[
        int | None, Option(help="Requests at each upstream at once. [default: as it says, or 8]")
    ] = None,
    max_queue: Annotated[int, Option(help="Requests that may wait; more get 429.")] = 1024,
    max_body_bytes: MaxBodyBytes = 4 * 2**20,
    max_queue_bytes: Annotated[int, Option(help="Of all open bodies; more get 429.")] = 2**28,
    priority: Annotated[
        Literal["vllm", "sglang"] | None,
        Option(help="Also send `priority`, as this engine reads it."),
    ] = None,
    embedder: Annotated[str, Option(help="hashed, minilm, another encoder, or none.")] = "hashed",
    history: Annotated[
        Path | None, Option(help="A .safetensors file, to resume from and to save in.")
    ] = None,
    guard_seconds: Guard = None,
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
        max_queue_bytes=max_queue_bytes,
        priority=priority,
        embedder=None if embedder == "none" else embedder,
        history=history,
        guard_seconds=guard_seconds,
        timeout=timeout,
        drain_seconds=drain_seconds,
        on_ready=announce,
    )


@group.command()
def replay(
    trace: Annotated[
        Path, Argument(metavar="TRACE", help="A table with a `prompt` column, or any trace.")
    ],
    server: Annotated[
        str, Option(metavar="URL", help="An OpenAI-compatible server, with no other traffic.")
    ],
    model: Annotated[str | None, Option(help="[default: the first that it lists]")] = None,
    load: Annotated[float, Option(help="A share of the server's measured capacity.")] = 0.9,
    requests: Annotated[
        int, Option(help="The most in a run. As many others teach the gateway.")
    ] = 200,
    seeds: Annotated[int, Option(help="Each is a direct run and one through the gateway.")] = 5,
    max_tokens: Annotated[int, Option(help="For a prompt whose row has none.")] = 512,
    slots: Annotated[
        int | None, Option(help="Requests that it runs at once. [default: as it says]")
    ] = None,
    hardware: Annotated[
        str | None, Option(help="For the forecast. [default: fitted to the server]")
    ] = None,
    guard_seconds: Guard = None,
    checkpoint: Annotated[
        Path | None, Option(help="A file for the finished passes, to go on from if it is cut off.")
    ] = None,
    api_key_variable: ApiKeyVariable = "OPENAI_API_KEY",
    as_json: JsonFlag = False,
) -> None:
    """Measure what the gateway gains on your own server."""
    found = scheduling.replay(
        trace,
        server,
        model=model,
        load=load,
        requests=requests,
        seeds=seeds,
        max_tokens=max_tokens,
        slots=slots,
        hardware=hardware,
        guard_seconds=guard_seconds,
        checkpoint=checkpoint,
        api_key_variable=api_key_variable,
        progress=True,
    )
    if as_json:
        print_json(asdict(found))
        return
    times = {"Mean, s": "mean_ttlt", "p99, s": "p99_ttlt"}
    table = new_table("To the last token", *times, numeric=(*times,))
    for way in dict.fromkeys(run["way"] for run in found.runs):
        own = [run for run in found.runs if run["way"] == way]
        table.add_row(way, *(f"{fmean(run[k] for run in own):,.2f}" for k in times.values()))
    console().print(table)
    saved, tail = interval(found.saved, ".1%"), interval(found.p99_ratio, ".2f")
    lines = (
        f"The gateway saves {saved} of the mean.",
        f"The forecast is {found.forecast_saved.value:.1%}, and "
        f"{found.oracle_saved.value:.1%} if every answer's length were known.",
        f"Its p99 is {tail} times the direct one.",
        f"{found.equal_answers:.1%} of its answers equal the direct ones. Between two direct runs, "
        f"{found.equal_when_direct:.1%} do.",
        f"A run had {found.requests:,} requests, at {load:.0%} of the {found.capacity:.3g} a "
        f"second that {found.slots} slots serve.",
    )
    print("", *lines, sep="\n")


def _hardware(name: str, kv_tokens: int | None, slots: int | None) -> scheduling.Hardware:
    changes: dict[str, Any] = {"kv_tokens": kv_tokens, "slots": slots}
    given = {field: value for field, value in changes.items() if value is not None}
    return replace(scheduling.Hardware.load(name), **given)
