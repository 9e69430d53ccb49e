"""The abstract's claims, judged from the measurements."""

from typing import Any

import numpy as np

from stanchion.experiments._outcome import Claim
from stanchion.experiments.scheduling._simulations import HIGHEST_LOAD, OURS, POOLED

_GAIN, _PREDICTION_SECONDS = 0.287, 0.5e-3
_CLOCK_NOISE = 0.1  # one run has no interval, so a smaller gain does not count
_share = "{value:.1%} ({low:.1%} to {high:.1%})".format_map


def judge_claims(measurements: dict[str, Any]) -> list[Claim]:
    mixed, predictor = measurements["settings"]["mixed"], measurements["predictor"]
    gain, tails = mixed["gain"], mixed["p99_ttlt"]
    ours, fcfs = (np.array(measurements["engine"]["ttlt"][name]) for name in (OURS, "fcfs"))
    embedding = predictor["seconds_per_embedding"]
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
            measured=f"the embedding alone takes {embedding * 1e3:.2f} ms on a CPU; it is "
            "MiniLM's, or in a quick run the model-free one",
            holds=embedding < _PREDICTION_SECONDS,
        ),
        Claim.tested(
            "The prompts' contents lower the latency",
            paper="implied by the design",
            measured=f"they save {_share(gain['embeddings'])} over a pooled history",
            holds=gain["embeddings"]["low"] > 0,
        ),
        Claim.tested(
            "The policy as a whole beats the usual heuristics",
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
            holds=gain[OURS]["value"] >= _GAIN and tails[OURS] <= tails["fcfs"],
        ),
        Claim.tested(
            "Ranking by the predicted distribution lowers the latency",
            paper="implied by the design",
            measured=f"it saves {_share(gain['index'])} over a constant guess, and on chat alone "
            f"{_share(measurements['settings']['chat alone']['gain']['index'])}",
            holds=gain["index"]["low"] > 0,
        ),
        Claim.tested(
            "It lowers the latency of a real engine",
            paper="vLLM on GPUs",
            measured=f"in one run on transformers, the mean is {ours.mean():.1f} s, and "
            f"{fcfs.mean():.1f} s under FCFS",
            holds=bool(ours.mean() < (1 - _CLOCK_NOISE) * fcfs.mean()),
        ),
    ]
