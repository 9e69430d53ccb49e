import json

import numpy as np
import pytest

MACHINE = """State;Action;Next state;Probability;Reward
new;run;new;0,5;4
new;run;Worn;0,5;4
worn;run;scrap;1;1
worn;sell;scrap;1;2
"""


def test_mdp_reads_names_and_ends_where_rows_do(stanchion, tmp_path):
    (table := tmp_path / "machine.csv").write_text(MACHINE)
    code, out, _ = stanchion("mdp", table, "--json", "--figure", tmp_path / "a.png")
    assert (code, [[*row.values()] for row in json.loads(out)]) == (
        0,
        [["new", "run", pytest.approx(10)], ["worn", "sell", 2], ["scrap", None, 0]],
    )
    assert (tmp_path / "a.png").stat().st_size > 1000
    first = json.loads(
        stanchion("mdp", table, "--discount", 0.5, "--radius", 1, "--keep-support", "--json")[1]
    )[0]
    assert (first["value"], first["value_if_certain"]) == pytest.approx((5, 6), abs=1e-5)
    table.write_text(MACHINE + "worn;polish;worn;1;1\n")
    assert "from state new, a loop earns" in stanchion("mdp", table)[2]
    table.write_text(MACHINE.replace("0,5;4", "0,4;4"))
    assert "state new, action run must add up to 1" in stanchion("mdp", table)[2]


def test_mdp_takes_a_gymnasium_id(stanchion, tmp_path):
    out = stanchion("mdp", "FrozenLake-v1", "--json", "--figure", tmp_path / "a.svg")[1]
    assert json.loads(out)[0]["value"] == pytest.approx(14 / 17)
    assert "neither a file" in stanchion("mdp", "FrozenPond")[2]
    assert "no table" in stanchion("mdp", "CartPole-v1")[2]


def test_evidence_names_a_winner_only_if_it_fits(stanchion, write_rows, tmp_path):
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(-3, 3, 200), rng.normal(size=200) / 10
    rows = write_rows(
        [{"Dose": a, "line": a + e, "step": (a > 0) + e} for a, e in zip(x, noise, strict=True)]
    )
    assert "linear leads" in stanchion("evidence", rows, "--x", "dose", "--y", "line")[1]
    options = "--x", "dose", "--y", "step", "--json", "--figure", tmp_path / "a.png"
    assert json.loads(stanchion("evidence", rows, *options)[1])["winner"] is None
    assert "exists" in stanchion("evidence", rows, *options)[2]


def test_shapley_gives_a_linear_models_closed_form(stanchion, tmp_path):
    (table := tmp_path / "rows.csv").write_text(
        "age,job,paid\n30,cook,1\n50,,0\n40,vet,1\n40,vet,0\n"
    )
    (tmp_path / "m.py").write_text("def f(rows):\n    return rows.age + 8 * (rows.job == 'cook')\n")
    command = "shapley", table, "--model", f"{tmp_path / 'm.py'}:f", "--drop", "Paid"
    out = stanchion(*command, "--row", 1, "--json", "--figure", tmp_path / "a.png")[1]
    assert {r["feature"]: r["shapley_value"] for r in json.loads(out)} == {"age": -10, "job": 6}
    assert "Mean size" in stanchion(*command, "--output", tmp_path / "values.csv")[1]
    assert len((tmp_path / "values.csv").read_text().splitlines()) == 9
    assert "failed on the columns job" in stanchion(*command, "--drop", "age")[2]


def test_a_row_of_totals_is_refused(stanchion, write_rows):
    rows = write_rows([{"x": x, "y": y} for x, y in [(1, 2), (2, 5), (3, 5), (4, 9), (10, 21)]])
    assert "total of the others" in stanchion("evidence", rows)[2]
    assert "total of the others" in stanchion("shapley", rows, "--model", "m.py:f")[2]
