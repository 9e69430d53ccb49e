import torch

from stanchion.experiments._outcome import Setup
from stanchion.experiments.robust_flow._problems import make_problem
from stanchion.experiments.robust_flow._report import judge_claims


def test_the_masks_say_what_was_spoilt(tmp_path):
    setup = Setup(tmp_path, True, None)
    ring = make_problem(setup, "ring, wrong labels", 0)
    assert torch.equal(ring.labels != ring.classify(ring.data), ring.is_mislabelled)
    assert ring.is_mislabelled.double().mean() == 0.4
    ring = make_problem(setup, "ring, distant cluster", 0)
    assert torch.equal(ring.data.norm(dim=1) > 4, ring.is_corrupted)


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("robust_flow")
    assert measured["ring, wrong labels"]["sweeps"][0]["auroc_mislabelled"] > 0.9
    for auroc, verdict in [(0.9, "does not hold"), (0.99, "holds")]:
        measured["digits, noisy"]["sweeps"][0]["auroc_corrupted"] = auroc
        assert judge_claims(measured)[0].verdict == verdict
