"""A simulated server: how long its steps take, and how much it holds."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from stanchion._options import check_integer, check_number
from stanchion.common.files.stored import check_version, replace_atomically, to_json
from stanchion.serve.scheduling._predictor import MAX_TOKENS

_FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Change a field with `dataclasses.replace`.

    Attributes:
        step: (a, b, c, d, e, f, g). A step of n tokens takes max(a + b·n, c + d·n) + e·K + f·P
            seconds, where decoding requests read K cached tokens, and P is the sum over prefill
            chunks of chunk × (context + chunk / 2). A step with any prefill takes g·K more,
            because attention then runs in a form that suits decoding less.
        experts: (h, s). A mixture of experts takes h·(1 − (1 − s)ⁿ) seconds more: h reads them
            all, and each token uses the share s of them.
        kv_tokens: The KV memory.
        slots: The most requests that run at once.
        step_tokens: The most tokens in a step. Longer prompts are read in chunks.
        lookahead: The first of this many waiting requests that fits is admitted. With 1, as in
            vLLM, nobody overtakes a request that waits for memory.
        swap_seconds: To move one token's KV memory out, or back in.
    """

    step: tuple[float, ...]
    kv_tokens: int
    slots: int = 256
    step_tokens: int = 2048
    lookahead: int = 1
    swap_seconds: float = 5.2e-6
    experts: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        # Only c may be negative, since its line holds from some n on.
        step = tuple(
            check_number(f"step[{k}]", value, "[-1e6, 1e6]" if k == 2 else "[0, 1e6]")
            for k, value in enumerate(self.step)
        )
        if len(step) != 7 or max(sum(step[:2]), sum(step[2:4])) <= 0:
            raise ValueError(f"step must be 7 numbers that give a token some time, got {self.step}")
        object.__setattr__(self, "step", step)
        seconds, share = self.experts
        experts = (
            check_number("experts[0]", seconds, "[0, 1e6]"),
            check_number("experts[1]", share, "[0, 1]"),
        )
        object.__setattr__(self, "experts", experts)
        check_integer("kv_tokens", self.kv_tokens, 2, MAX_TOKENS)
        check_integer("step_tokens", self.step_tokens, 1, MAX_TOKENS)
        check_integer("slots", self.slots, 1, self.step_tokens)
        check_integer("lookahead", self.lookahead, 1, 1024)
        check_number("swap_seconds", self.swap_seconds, "[0, 1e6]")

    @staticmethod
    def presets() -> list[str]:
        """The names that `load` knows."""
        return list(PRESETS)

    @classmethod
    def load(cls, source: "str | Path | Hardware") -> "Hardware":
        """A preset by its name, or a file that `save` wrote."""
        if isinstance(source, Hardware):
            return source
        if str(source).casefold() in PRESETS:
            return PRESETS[str(source).casefold()]
        if not Path(source).is_file():
            raise ValueError(
                f"hardware must be a file or one of {', '.join(PRESETS)}, got {source}"
            )
        try:
            saved = json.loads(Path(source).read_bytes())
            version = saved["format_version"]
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{source} is not a saved description of hardware") from None
        check_version(source, version, _FORMAT_VERSION)
        try:
            return cls(**{name: value for name, value in saved.items() if name != "format_version"})
        except (ValueError, TypeError) as error:
            raise ValueError(f"{source}: {error}") from None

    def save(self, path: str | Path) -> None:
        with replace_atomically(Path(path)) as file:
            file.write(
                to_json({"format_version": _FORMAT_VERSION, **asdict(self)}, indent=2) + b"\n"
            )

    @classmethod
    def fit(
        cls,
        profile: str | Path,
        *,
        kv_tokens: int,
        slots: int = 256,
        step_tokens: int = 2048,
        layers: int | None = None,
        gpus: int | None = None,
        hidden_size: int | None = None,
        link_speed: float | None = None,
        link_latency: float = 20e-6,
    ) -> Self:
        """Fits `step` to the measured steps that such a server could take.

        Args:
            profile: A table of steps, with `seconds`, `prefill_tokens`, `prefill_context`,
                `decode_requests` and `decode_context` (per request). Or LLMServingSim's
                `dense.csv`, beside its `attention.csv`, `per_sequence.csv` and any `moe.csv`.
            layers: The model's number of layers. This and the rest are for such kernels only.
            gpus: Over which each layer is split. By default the profile's name or folder says,
                as in "tp2"; or else 1.
            hidden_size: The model's width, for several GPUs.
            link_speed: Between them, in GB a second. `link_latency` is in seconds.
        """
        from stanchion.serve.scheduling._kernels import Model
        from stanchion.serve.scheduling._profile import fit_step

        limits: dict[str, Any] = {
            "kv_tokens": kv_tokens,
            "slots": slots,
            "step_tokens": step_tokens,
        }
        cls(step=(1, 0, 0, 0, 0, 0, 0), **limits)  # checks them
        model = Model(layers, gpus, hidden_size, link_speed, link_latency)
        step, experts = fit_step(Path(profile), model, **limits)
        return cls(step=step, experts=experts, **limits)


# From `Hardware.fit`, on the kernel profiles of casys-kaist/LLMServingSim (MIT).
PRESETS = {
    "rtx4090-llama3.1-8b": Hardware(
        step=(0.01733, 3.47e-5, 0.002649, 8.725e-5, 1.41e-7, 4.416e-9, 2.959e-7), kv_tokens=41_408
    ),
    "rtxpro6000-llama3.1-8b": Hardware(
        step=(0.01161, 1.681e-5, 0.007764, 3.169e-5, 8.571e-8, 2.66e-9, 7.634e-8),
        kv_tokens=585_000,
        slots=128,
    ),
}
