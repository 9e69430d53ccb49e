import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from stanchion.serve.scheduling import Hardware, Trace, simulate

FIXTURE = Path(__file__).parents[2] / "fixtures" / "hardware_v1.json"
STEP = (0.017, 3e-5, 0.005, 9e-5, 1.5e-7, 5e-9, 2e-7)


def test_a_fit_recovers_the_coefficients_that_made_the_profile(write_rows):
    a, b, c, d, e, f, g = STEP
    rows = []
    for chunk, before, decodes, each in itertools.product(
        [0, 16, 128, 512, 1500], [0, 4000], [0, 1, 16, 64], [100, 500]
    ):
        tokens, read = chunk + decodes, decodes * each
        seconds = max(a + b * tokens, c + d * tokens) + (e + g * (chunk > 0)) * read
        rows.append(
            {
                "prefill_tokens": chunk,
                "prefill_context": before,
                "decode_requests": decodes,
                "decode_context": each,
                "seconds": seconds + f * chunk * (before + chunk / 2),
            }
        )
    np.testing.assert_allclose(
        Hardware.fit(write_rows(rows), kv_tokens=10**5).step, STEP, rtol=0.05
    )
    with pytest.raises(ValueError, match="only prefill or only decode"):
        Hardware.fit(write_rows([r for r in rows if r["decode_requests"]]), kv_tokens=10**5)


def kernels(tmp_path, name="mlp"):
    tmp_path.mkdir(exist_ok=True)
    (tmp_path / "dense.csv").write_text(
        f"layer,tokens,time_us\nembedding,1,7\nembedding,101,7\n{name},1,101\n{name},101,201\n"
    )
    (tmp_path / "per_sequence.csv").write_text("layer,sequences,time_us\nhead,1,50\nhead,9,50\n")
    steps = [f"{n},0,0,0,{n * n / 2 * 0.01}" for n in (2, 10, 50, 100)]
    steps += [f"0,0,{n},{size},{n * size * 0.1}" for n in (1, 8) for size in (10, 300)]
    header = "prefill_chunk,kv_prefill,n_decode,kv_decode,time_us"
    (tmp_path / "attention.csv").write_text("\n".join([header, *steps]))
    return tmp_path / "dense.csv"


def test_kernel_times_are_summed_over_the_layers(tmp_path):
    a, b, _, _, e, f, _ = Hardware.fit(kernels(tmp_path), kv_tokens=9999, layers=4).step
    np.testing.assert_allclose([a, b, e, f], [457e-6, 4e-6, 0.4e-6, 0.04e-6], rtol=1e-3)
    with pytest.raises(ValueError, match="layers must be given"):
        Hardware.fit(tmp_path / "dense.csv", kv_tokens=9999)


def test_a_link_is_paid_for_twice_a_layer(tmp_path):
    options = {"profile": kernels(tmp_path / "tp2"), "kv_tokens": 9999, "layers": 4}
    with pytest.raises(ValueError, match=r"2 GPUs.*hidden_size and link_speed"):
        Hardware.fit(**options)
    a, b, *_ = Hardware.fit(**options, hidden_size=500, link_speed=1, link_latency=1e-5).step
    np.testing.assert_allclose([a, b], [457e-6 + 8 * 2e-5, 4e-6 + 8 * 1e-6], rtol=1e-3)


def test_experts_cost_as_many_as_a_step_reaches(tmp_path):
    profile = kernels(tmp_path, "qkv_proj")
    with pytest.raises(ValueError, match=r"must be in moe\.csv"):
        Hardware.fit(profile, kv_tokens=9999, layers=4)
    rows = [f"{n},{k},{50 * k}" for n in range(1, 101) for k in {2, min(2 * n, 16)}]
    (tmp_path / "moe.csv").write_text("\n".join(["tokens,activated_experts,time_us", *rows]))
    hardware = Hardware.fit(profile, kv_tokens=9999, layers=4)
    assert hardware.experts == pytest.approx((4 * 16 * 50e-6, 1 / 8), rel=0.01)
    times = [
        simulate(Trace([0] * 8, [1] * 8, [5] * 8), h).mean_ttlt
        for h in (hardware, replace(hardware, experts=(0, 0)))
    ]
    assert times[0] - times[1] == pytest.approx(5 * 3.2e-3 * (1 - (7 / 8) ** 8), rel=0.01)


def test_the_first_format_opens_and_a_newer_one_is_refused(tmp_path):
    hardware = Hardware(step=STEP, kv_tokens=5000, slots=8, lookahead=2)
    assert Hardware.load(FIXTURE) == hardware
    hardware = replace(hardware, experts=(0.04, 0.0625))
    assert Hardware.load(FIXTURE.with_name("hardware_v2.json")) == hardware
    hardware.save(path := tmp_path / "gpu.json")
    assert Hardware.load(path) == hardware
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(ValueError, match="version 3"):
        Hardware.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": (0,) * 7}, "give a token some time"),
        ({"step": STEP[:6]}, "7 numbers"),
        ({"slots": 5000}, "slots must be"),
        ({"swap_seconds": -1}, "swap_seconds must be"),
    ],
)
def test_impossible_hardware_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Hardware(**{"step": STEP, "kv_tokens": 100} | options)
