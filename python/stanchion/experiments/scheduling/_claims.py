"""The abstract's claims, judged from the measurements."""

from typing import Any

import numpy as np

from stanchion.common.statistics import mean_of_runs
from stanchion.experiments._outcome import Claim
from stanchion.experiments.scheduling._simulations import HIGHEST_LOAD, OURS, POOLED

_GAIN, _PREDICTION_SECONDS = 0.287, 0.5e-3
_share = "{value:.1%} ({low:.1%} to {high:.1%})".format_map


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    mixed, predictor = measurements["settings"]["mixed"], measurements["predictor"]
    gain, tails = mixed["gain"], mixed["p99_ttlt"]
    ours, fcfs = (np.array(measurements["engine"]["ttlt"][name]) for name in (OURS, "fcfs"))
    saved, embedding = mean_of_runs(fcfs - ours), predictor["seconds_per_embedding"]
    return [
        Claim.tested(
            "Similar past prompts predict an answer's length",
            paper="accurate",
            measured="Spearman's correlation is {value:.2f} ({low:.2f} to {high:.2f})".format_map(
                predictor["spearman"]
            ),
            holds=predictor["spearman"]["low"] > 0,
        ),
        Claim.tested(
            "The prediction is light",
            paper="under 0.5 ms, on a GPU",
            measured=f"the embedding takes {embedding * 1e3:.2f} ms on a CPU",
            holds=embedding < _PREDICTION_SECONDS,
        ),
        Claim.tested(
            "The prompts' contents lower the latency",
            paper="implied by the design",
            measured=f"they save {_share(gain['embeddings'])} over a pooled history",
            holds=gain["embeddings"]["low"] > 0,
        ),
        Claim.tested(
            "The cost model and the index beat the usual heuristics",
            paper="the best overall efficiency",
            measured=f"without embeddings, the mean is {_share(gain[POOLED])} below that of "
            f"{mixed['best_baseline']}, the best baseline",
            holds=gain[POOLED]["low"] > 0,
        ),
        Claim.tested(
            "Efficiency improves by over 28.7%",
            paper="28.7% below TRAIL, for Qwen3-32B on an H800",
            measured=f"{_share(gain[OURS])} at {HIGHEST_LOAD:.0%} load; the oracle saves "
            f"{_share(gain['oracle'])}. p99 is {tails[OURS]:.0f} s, and "
            f"{tails['fcfs']:.0f} s under FCFS",
            holds=gain[OURS]["value"] >= _GAIN,
        ),
        Claim.tested(
            "It lowers the latency of a real engine",
            paper="vLLM on GPUs",
            measured=f"in one run on transformers, the mean falls from {fcfs.mean():.1f} s to "
            f"{ours.mean():.1f} s; a request saves {saved.low:.1f} to {saved.high:.1f} s",
            holds=saved.low > 0,
        ),
    ]
