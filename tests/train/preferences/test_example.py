import runpy
from pathlib import Path

import pytest


def test_the_reward_model_learns_the_mean_and_not_the_majority():
    gaps = runpy.run_path(f"{Path(__file__).parents[3]}/examples/reward_model.py")["gaps"]
    assert gaps == pytest.approx({"with_times": 0.375, "choices_alone": -0.134}, abs=0.12)
