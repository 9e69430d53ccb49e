import json

import pytest


@pytest.fixture
def statements(tmp_path):
    """In the layout of O*NET's text files, with made-up tasks."""
    rows = [
        "O*NET-SOC Code|Task ID|Task|Task Type|Date",
        "15-1254.00|1|Style pages, and test.|Core|07/2017",
    ]
    rows += ['15-1254.00|2|"Patch" servers.|n/a|07/2017', "11-1011.00|3|Lead.|Core|07/2014"]
    (path := tmp_path / "Task Statements.txt").write_text("\r\n".join(rows).replace("|", "\t"))
    return path


def test_peoples_ratings_with_onets_files(stanchion, statements, tmp_path):
    rows = ["O*NET-SOC Code|Task ID|Scale ID|Category|Data Value", "15-1254.00|1|FT|1|9.5"]
    rows += ["15-1254.00|1|IM|n/a|4.50", "15-1254.00|1|RT|n/a|100", "15-1254.00|2|IM|n/a|1.50"]
    (importance := tmp_path / "Task Ratings.txt").write_text("\n".join(rows).replace("|", "\t"))
    (ratings := tmp_path / "ratings.csv").write_text(
        "Our panel\n\nOccupation;Task ID;Rater;Rater kind;Reward;Risk individual;"
        "Risk organizational;Risk societal\n15-1254;1;[b]A;Human;5;1;3;2\n"
        "15-1254.00;2;[b]A;human;1;1;1;1\n"
    )
    (index := tmp_path / "index.csv").write_text(
        'task_name,pct\n"style pages, and test.",25\nnone,75\n'
    )
    command = [
        "risk-reward",
        "analyze",
        statements,
        ratings,
        "--importance",
        importance,
        "--usage",
        index,
    ]
    (web,) = json.loads(stanchion(*command, "--json")[1])["panels"]["human"]["occupations"]
    assert (web["reward"], web["risk"], web["tasks_in_index"]) == (4, 2.5, 1)
    code, out, _ = stanchion(*command, "--occupation", "15-12", "--figure", tmp_path / "f.png")
    assert (code, "[b]A" in out, "75.0% of all usage" in out) == (0, True, True)
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")


def test_a_real_servers_ratings_are_marked_and_read_back(
    stanchion, statements, real_server, tmp_path
):
    options = ["--server", real_server[0], "--model", real_server[1], "--max-tokens", 3]
    command = ["risk-reward", "rate", statements, "--occupation", "11", *options]
    assert stanchion(*command, "--output", output := tmp_path / "ratings.csv")[0] == 0
    assert "Model-labelled" in stanchion("risk-reward", "analyze", statements, output)[1]
    assert "--overwrite" in stanchion(*command, "--output", output)[2]
