import pytest

from stanchion.experiments.evidence import SETTINGS, multiplicity


def test_the_quick_run_finds_both_multiplicities_and_the_samplers_posterior(quick_run):
    measured = quick_run("evidence")
    found = [multiplicity(measured["growth"][name]) for name in SETTINGS]
    assert found == pytest.approx([2, 2, 1, 2, 2], abs=0.35)
    assert measured["posterior"]["statistic"] < 0.01
