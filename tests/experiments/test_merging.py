import torch

from stanchion.experiments.merging._baselines import magmax, opcm, pairwise_tsv
from stanchion.experiments.merging._report import judge_claims
from stanchion.repair.merging import ContinualMerger


def test_the_baselines_on_small_cases():
    changes = torch.tensor([[[3.0, 0], [0, -1]], [[-1, 0], [0, 5]]])
    found = magmax([{"w": change} for change in changes])["w"]
    torch.testing.assert_close(found, torch.tensor([[3.0, 0], [0, 5]]))
    # The second task loses its diagonal, and the sum gets the mean norm of 5.
    tasks = [{"w": torch.tensor(w)} for w in ([[4.0, 0], [0, 3]], [[3.0, 4], [0, 0]])]
    expected = torch.tensor([[4.0, 4], [0, 3]]) * 5 / 41**0.5
    torch.testing.assert_close(opcm(tasks)[-1]["w"], expected)


def test_for_two_tasks_pairwise_tsv_is_the_merger():
    generator, merger = torch.Generator().manual_seed(0), ContinualMerger({"w": torch.zeros(9, 6)})
    tasks = [{"w": torch.randn(9, 6, generator=generator)} for _ in "ab"]
    for name, task in zip("ab", tasks, strict=True):
        merger.add(name, task)
    torch.testing.assert_close(pairwise_tsv(tasks)[-1], merger.merged(), atol=1e-4, rtol=0)


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("merging")
    assert measured["runs"][0]["differences"]["reversed"] < 1e-5
    for accuracy, verdict in [(0.0, "does not hold"), (1.01, "holds")]:
        measured["runs"][0]["methods"]["GS3R"]["accuracies"] = [accuracy] * 4
        assert judge_claims(measured)[1].verdict == verdict
