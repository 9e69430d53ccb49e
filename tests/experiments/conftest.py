import json

import pytest


@pytest.fixture
def quick_run(stanchion, tmp_path):
    """Runs an experiment, checks that it draws its figure, and gives its measurements."""

    def run(name):
        assert stanchion("reproduce", name, "--quick", "--output", tmp_path)[0] == 0
        assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / "result.json").read_bytes())["measurements"]

    return run
