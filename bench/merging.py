"""Merges: one large matrix against its SVDs alone, and whole models against mergekit's TIES."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from huggingface_hub import snapshot_download

from bench import measure
from bench.contest import Contest, Outputs, Result, hold, speed_ups
from stanchion.common.lm.loading import load_model
from stanchion.common.training import descend
from stanchion.repair.merging import Checkpoint, ContinualMerger

PACKAGES = ("torch", "mergekit")
BASE, CHAT = "HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct"
SVDS, PEER, DENSITY = "two float64 SVDs", "mergekit's TIES", 0.2


def run(_: Namespace) -> Iterator[Result]:
    yield hold(partial(contest, 2048, 5632), also_on_one_thread=False)
    with tempfile.TemporaryDirectory() as folder:
        yield from _whole_models(Path(folder))


def contest(rows: int, columns: int) -> Contest:
    def make_changes(seed: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [*torch.randn(2, rows, columns, generator=generator)]

    def ours(changes: list[torch.Tensor]) -> torch.Tensor:
        merger = ContinualMerger({"w": torch.zeros(rows, columns)}, device="cpu")
        for name, change in zip("ab", changes, strict=True):
            merger.add(name, {"w": change})
        return merger.merged()["w"]

    def svds(changes: list[torch.Tensor]) -> list[Any]:
        return [torch.linalg.svd(change.double(), full_matrices=False) for change in changes]

    def errors(outputs: Outputs) -> dict[str, float]:
        left, values, right = (
            torch.cat([part[: rows // 2] for part in parts])
            for parts in zip(*((u.T, s, vt) for u, s, vt in outputs[SVDS][0]), strict=True)
        )
        q, z = (u @ vt for u, _, vt in svds([left, right]))
        expected = q.T * values @ z
        return {"ours": float((outputs["ours"][0] - expected).norm() / expected.norm())}

    return Contest(
        job="Merge two dense tasks",
        size=f"{rows:,}×{columns:,}",
        make_input=make_changes,
        ours=ours,
        peers={SVDS: svds},
        rounds=3,
        errors=errors,
        targets={SVDS: 2},
    )


def _whole_models(folder: Path) -> Iterator[Result]:
    """Each as its command, from files to files, in a process of its own."""
    patterns = ["*.json", "*.txt", "model.safetensors"]
    base, chat = (snapshot_download(name, allow_patterns=patterns) for name in (BASE, CHAT))
    tasks = {"chat": chat, "manual": str(_tuned_on_the_manual(folder / "manual"))}
    recipe = {
        "merge_method": "ties",
        "base_model": base,
        "dtype": "float32",
        "out_dtype": "bfloat16",
    }
    models = [{"model": m, "parameters": {"density": DENSITY, "weight": 1}} for m in tasks.values()]
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe | {"models": models}))
    theirs, their_peak = _timed("mergekit.scripts.run_yaml", path, folder / "mergekit")
    for method, title in [("ties", "TIES"), ("gs3r", "GS3R")]:
        state, out = folder / "state", folder / method
        options = ["--base", base, "--method", method, "--settings-from", "chat", "--device", "cpu"]
        named = [f"{name}={source}" for name, source in tasks.items()]
        taken, peak = _timed(
            "stanchion.cli", "merge", *named, *options, "--state", state, "--output", out
        )
        size = sum(file.stat().st_size for file in state.rglob("*.safetensors")) / 2**20
        shutil.rmtree(state)
        seconds = {"ours": np.array([taken]), PEER: np.array([theirs])}
        yield Result(
            job=f"Merge two models by {title}",
            size=f"SmolLM2-360M; state {size:,.0f} MB; the peer's peak {their_peak:,.0f} MB",
            seconds=measure.quartiles(seconds),
            speed_ups=speed_ups(seconds),
            errors={"ours": _gap(out, folder / "mergekit", base)} if method == "ties" else {},
            peak_megabytes=peak,
        )


def _tuned_on_the_manual(folder: Path) -> Path:
    model, tokenizer = load_model(BASE, device="cpu")
    text = (Path(__file__).parents[1] / "docs" / "merging.md").read_text("utf-8")
    rows = tokenizer(text, return_tensors="pt").input_ids[0, :1024].view(8, -1)

    def loss(batch: list[int]) -> Any:
        return model(rows[batch], labels=rows[batch]).loss

    descend(model.parameters(), loss, len(rows), epochs=1, batch_size=1, rate=2e-4, seed=0)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _timed(module: str, *arguments: object) -> tuple[float, float]:
    """Its seconds, and its peak of resident megabytes."""
    command, peak, started = [sys.executable, "-m", module, *map(str, arguments)], 0, time.time()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.time() - started, peak / 2**20


def _gap(ours: Path, theirs: Path, base: str) -> float:
    """As a share of the peer's update."""
    found, expected, start = Checkpoint(ours), Checkpoint(theirs), Checkpoint(base)
    gaps, updates = (
        torch.stack([(each[key].float() - expected[key].float()).norm() for key in start]).norm()
        for each in (found, start)
    )
    return float(gaps / updates)
