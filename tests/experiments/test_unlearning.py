import torch

from stanchion.experiments.unlearning._baselines import min_max_step
from stanchion.experiments.unlearning._report import judge_claims


def test_min_max_takes_its_gradient_along_the_forget_gradient():
    theta = torch.zeros(3, requires_grad=True)
    hessian = torch.tensor([[1, 0, 0], [0, 1, 0.5], [0, 0.5, 1]])
    surrogate = min_max_step(
        torch.optim.SGD([theta], 0.1),
        lambda: theta @ torch.tensor([3.0, 4, 0]),
        lambda: theta[0] + theta @ hessian @ theta / 2,
        0.5,
    )
    torch.testing.assert_close(surrogate, 0.425, atol=1e-6, rtol=0)
    torch.testing.assert_close(theta.data, torch.tensor([-0.13, -0.04, -0.02]))


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("unlearning")
    assert judge_claims(measured)[0].verdict == "holds"
    for gap, verdict in [(0.019, "holds"), (0.021, "does not hold")]:
        for run in (run for runs in measured["classifier"].values() for run in runs):
            run["ROSU"] = run["retrained"] | {"test": run["retrained"]["test"] - gap}
        assert judge_claims(measured)[3].verdict == verdict
