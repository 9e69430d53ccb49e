import json

import numpy as np
import pytest

from stanchion.train.preferences import estimate, simulate

A, B = np.random.default_rng(0).integers(9, size=(2, 200))
Z, T = simulate(0.2 * (A - B), boundary=1.25)
T = T.round(4)
ROWS = [
    {"choice": int(z), "time": t, "a": int(a), "b": int(b), "who": f"[b]p{k % 2}"}
    for k, (z, t, a, b) in enumerate(zip(Z, T, A, B, strict=True))
]


def test_a_spreadsheets_file_gives_what_the_library_gives(stanchion, tmp_path):
    lines = [
        f"{z > 0};{t * 1000:.1f};{a};{b}".replace(".", ",")
        for z, t, a, b in zip(Z, T, A, B, strict=True)
    ]
    path = tmp_path / "choices.csv"
    path.write_text("\n".join(["Study 1", "Choice;RT;Left-price;Right price", ";;3;4", *lines]))
    options = "--unit", "ms", "--feature", "left-price-right price", "--json"
    code, out, _ = stanchion("preferences", path, *options)
    found, expected = json.loads(out), estimate(Z, T, features=A - B)
    assert (code, found["rows"], found["unanswered"]) == (0, 200, 1)
    for name in ("mean", "low", "bradley_terry"):
        assert found[name] == pytest.approx(getattr(expected, name), abs=1e-3)


def test_the_table_shows_groups_and_what_was_not_used(stanchion, write_rows):
    options = "--group", "who", "--delay", "estimate", "--resamples", 20
    out = stanchion("preferences", write_rows(ROWS), *options)[1]
    expected = estimate(Z, T, groups=np.arange(200) % 2, delay=None, resamples=0)
    for text in (f"{expected.mean:.4g}", "[b]p1", "times in seconds", "Not used: a, b."):
        assert text in out


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"time": 0}, [], "line 4: time must be positive, got 0; --min-time"),
        ({"time": None}, [], "line 4: time is empty"),
        ({"choice": "left"}, [], "line 4: choice must be ±1"),
        ({"choice": 0}, [], "both 0 and -1"),
        ({"a": "?"}, ["--feature", "a"], "line 4: a must be a finite number"),
        ({}, ["--unit", "ms"], "looks like seconds"),
        ({}, ["--feature", "c"], "there is no feature c; found choice, time"),
        ({}, [f"--feature={f}" for f in ("a", "b", "a-b")], "'a-b' follows from 'a', 'b'"),
    ],
)
def test_errors_name_their_cause(stanchion, write_rows, change, options, message):
    path = write_rows([*ROWS[:3], ROWS[3] | change, *ROWS[4:]])
    code, _, err = stanchion("preferences", path, *options)
    assert code == 1
    assert message in err


def test_milliseconds_are_recognised(stanchion, write_rows):
    path = write_rows([row | {"time": 1000 * row["time"]} for row in ROWS])
    assert "looks like milliseconds; if so, pass --unit ms" in stanchion("preferences", path)[2]


def test_a_feature_with_two_readings_is_refused(stanchion, write_rows):
    path = write_rows([row | {"a_b": 1} for row in ROWS])
    code, _, err = stanchion("preferences", path, "--feature", "a-b")
    assert (code, "could be a_b or a less b" in err) == (1, True)
