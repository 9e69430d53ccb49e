import json

import pytest

from stanchion.serve.scheduling import Hardware, simulate

TRACE = "examples/trace.csv"


@pytest.fixture(autouse=True)
def _in_the_root(request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)


def test_simulate_prints_what_the_library_finds(stanchion):
    arguments = ["--policy", "MLFQ", "--hardware", "rtx4090-llama3.1-8b"]
    result = json.loads(stanchion("schedule", "simulate", TRACE, *arguments, "--json")[1])
    expected = simulate(TRACE, "rtx4090-llama3.1-8b", policy="mlfq")
    assert result["requests"] == result["completed"] == expected.requests
    for name in ("mean_ttlt", "p99_ttlt", "mean_ttft", "throughput", "preemptions"):
        assert result[name] == getattr(expected, name)
    assert f"{expected.mean_ttlt:.3f}" in stanchion("schedule", "simulate", TRACE, *arguments)[1]


def test_compare_draws_and_agrees_with_simulate(stanchion, tmp_path):
    options = ["--loads", "0.9,0.5", "--figure", tmp_path / "curves.png", "--json"]
    rows = json.loads(stanchion("schedule", "compare", TRACE, *options)[1])["results"]
    alone = json.loads(stanchion("schedule", "simulate", TRACE, "--load", 0.9, "--json")[1])
    assert {"load": 0.9, **alone} in rows
    assert len(rows) == 12
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_fitted_hardware_can_be_simulated(stanchion, tmp_path):
    steps = [f"{n},0,0,0,{0.01 + n / 1e4}" for n in (1, 100, 1000)]
    steps += [f"0,0,{n},50,{0.01 + n / 1e4}" for n in (1, 10, 100)]
    header = "prefill_tokens,prefill_context,decode_requests,decode_context,seconds"
    (profile := tmp_path / "steps.csv").write_text("\n".join([header, *steps]))
    output = tmp_path / "gpu.json"
    assert stanchion("schedule", "fit", profile, "--kv-tokens", 90_000, "--output", output)[0] == 0
    assert Hardware.load(output).step[:2] == pytest.approx((0.01, 1e-4))
    assert stanchion("schedule", "simulate", TRACE, "--hardware", output)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", TRACE, "--kv-tokens", 300], "can never fit"),
        (["simulate", TRACE, "--load", 0], "--load must be"),
        (["compare", TRACE, "--loads", "high"], "--loads must be"),
        (["compare", TRACE, "--figure", "curves.csv"], "must end in .png"),
    ],
)
def test_a_mistake_is_named(stanchion, arguments, message):
    code, _, errors = stanchion("schedule", *arguments)
    assert code != 0
    assert message in errors
