import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from stanchion.repair.unlearning import Unlearner


class Point(nn.Module):
    """A vector in two parts, so that a projection by tensor would show."""

    def __init__(self, size=3, dtype=torch.float64, value=0.0):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.full((n,), value, dtype=dtype)) for n in (1, size - 1))

    def forward(self):
        return torch.cat([self.a, self.b])


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def step_of(point, forget, retain, *, rate=0.1, **options):
    unlearner = Unlearner(point, torch.optim.SGD(point.parameters(), rate), **options)
    return unlearner.step(lambda: forget(point()), lambda: retain(point()))


def worked_retain(x):
    return x[0] + x @ vector([1, 0, 0], [0, 1, 0.5], [0, 0.5, 1]) @ x / 2


def test_a_step_worked_by_hand():
    point = Point()
    step = step_of(point, lambda x: x @ vector(3, 4, 0), worked_retain, radius=0.5)
    torch.testing.assert_close(point(), vector(-0.1, 0.05, -0.028125))
    assert (step.coupling, step.surrogate_loss, step.length) == pytest.approx((0.6, 0.125, 0.1))


def test_two_passes_hand_on_the_plain_retain_gradient():
    point = Point()
    step = step_of(point, lambda x: x @ vector(3, 4, 0), worked_retain, radius=0.5, passes=2)
    torch.testing.assert_close(point(), vector(-0.1, 0.1, 0))
    assert step.surrogate_loss is None


@pytest.mark.parametrize("seed", range(5))
def test_the_update_is_the_gradient_through_the_perturbation(seed):
    torch.manual_seed(seed)
    centre, matrix, point = torch.randn(7).double(), torch.randn(9, 7).double(), Point(7, value=0.3)

    def retain(x):
        return (matrix @ x).sin().sum()

    x = point().detach().requires_grad_()
    (g,) = torch.autograd.grad(retain(x), x)
    q = (x - centre) - g * (g @ (x - centre)) / (g @ g)
    (expected,) = torch.autograd.grad(retain(x + 0.2 * q / q.norm()), x)
    step_of(
        point,
        lambda x: (x - centre).square().sum() / 2,
        retain,
        rate=1,
        radius=0.2,
        amplification=0,
    )
    torch.testing.assert_close(x - point(), expected)


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1e3])
def test_parallel_gradients_get_no_move_and_small_ones_a_whole_projection(scale):
    g = torch.randn(10**6 + 10**5, generator=torch.Generator().manual_seed(0)) * scale
    step = step_of(Point(len(g), torch.float32), lambda x: x @ (3.3 * g), lambda x: x @ g)
    assert (step.length, step.coupling) == (0, pytest.approx(1, abs=1e-5))
    point = Point()
    step_of(point, lambda x: x @ vector(3, 4, 0), lambda x: x[0] * scale**2, passes=2)
    torch.testing.assert_close(point(), vector(-0.1 * scale**2, 0.1, 0))


def test_a_retain_gradient_of_zero_constrains_nothing():
    point = Point()
    step_of(point, lambda x: x @ vector(3, 4, 0), lambda x: 0 * x.sum())
    torch.testing.assert_close(point(), vector(0.06, 0.08, 0))


def test_growth_raises_the_loss_by_its_share_and_stops_at_the_stop_loss():
    point, losses = Point(), []
    unlearner = Unlearner(point, torch.optim.SGD(point.parameters(), 0), growth=0.5, stop_loss=4)
    for _ in range(5):
        losses.append(unlearner.step(lambda: 2 + point() @ vector(3, 4, 0), lambda: point()[0]))
    assert [step.forget_loss for step in losses] == pytest.approx([2, 3, 4, 4, 4])
    assert [step.reached for step in losses[:2] + losses[4:]] == [False, False, True]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_below_half_precision_add_up(kind, dtype):
    ends = []
    for point in (Point(3, dtype, 1.0), Point(3, torch.float32, 1.0)):
        unlearner = Unlearner(point, kind(point.parameters(), 2e-4))
        for _ in range(200):
            unlearner.step(lambda p=point: p()[1], lambda p=point: p()[0])
        ends.append(point().detach())
    assert torch.equal(ends[0], ends[1].to(dtype))
    assert ends[0][1] > 1.03


def test_masters_follow_weights_that_the_caller_loads():
    point = Point(3, torch.bfloat16, 1.0)
    unlearner = Unlearner(point, torch.optim.SGD(point.parameters(), 1e-6))
    point.load_state_dict(Point(3, torch.bfloat16, 5.0).state_dict())
    unlearner.step(lambda: point()[1], lambda: point()[0])
    assert point().tolist() == [5, 5, 5]


def test_dropout_is_replayed_and_statistics_follow_one_retain_pass():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 30), nn.BatchNorm1d(30), nn.Dropout(), nn.Linear(30, 1))
    twin, (gone, kept) = copy.deepcopy(model), torch.randn(2, 16, 4)
    unlearner = Unlearner(model, torch.optim.SGD(model.parameters(), 0.1), radius=1e-6)
    step = unlearner.step(
        lambda: model(gone + 9).square().mean(), lambda: model(kept).square().mean()
    )
    twin(kept)
    assert step.surrogate_loss == pytest.approx(step.retain_loss, 1e-5)
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()), rtol=0, atol=0)


def test_the_surrogate_is_seen_under_autocast():
    torch.manual_seed(0)
    model, (gone, kept) = nn.Linear(4, 1), torch.randn(2, 16, 4)
    unlearner = Unlearner(model, torch.optim.SGD(model.parameters(), 0.1), radius=1)
    with torch.autocast("cpu"):
        step = unlearner.step(
            lambda: model(gone).square().mean(), lambda: model(kept).square().mean()
        )
    assert step.surrogate_loss > step.retain_loss + 0.1


@pytest.mark.parametrize("failing_call", [1, 2, 3])
def test_a_failed_pass_changes_nothing(failing_call):
    model, calls = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), []
    before = copy.deepcopy(model.state_dict())

    def loss():
        calls.append(None)
        return model(torch.randn(8, 4)).exp().sum() * (
            torch.nan if len(calls) == failing_call else 1
        )

    with pytest.raises(FloatingPointError, match="_loss and its gradient must be finite"):
        Unlearner(model, torch.optim.Adam(model.parameters()), radius=1).step(loss, loss)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_parameters_that_share_a_gradient_or_have_none():
    model = nn.ParameterList(torch.zeros(2) for _ in range(3))
    unlearner = Unlearner(
        model, torch.optim.SGD(model.parameters(), 1), passes=2, amplification=2**0.5
    )
    slopes = torch.tensor([[1.0, 1], [1, 0]])
    unlearner.step(*(lambda s=s: (model[0] + model[1]) @ s for s in slopes))
    assert parameters_to_vector(model).tolist() == pytest.approx([-1, 1, -1, 1, 0, 0])


def test_bad_use_is_named():
    point = Point()
    groups = torch.optim.SGD([{"params": point.a, "lr": 1}, {"params": point.b}], 0.1)
    with pytest.raises(ValueError, match="one learning rate"):
        Unlearner(point, groups).step(lambda: point()[0], lambda: point()[1])
    with pytest.raises(TypeError, match="forget_loss must be a function"):
        Unlearner(point, groups, growth=0.1).step(point()[0], point()[1])
    with pytest.raises(TypeError, match="LBFGS"):
        Unlearner(point, torch.optim.LBFGS(point.parameters()))


def test_a_fused_optimiser_gets_gradients_in_the_parameters_layout():
    torch.manual_seed(0)
    plain, (gone, kept) = nn.Conv2d(3, 4, 3), torch.randn(2, 5, 3, 4, 4)
    other = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    for model in (plain, other):
        unlearner = Unlearner(model, torch.optim.AdamW(model.parameters(), 0.1, fused=True))
        unlearner.step(
            lambda m=model: m(gone).square().mean(), lambda m=model: m(kept).square().mean()
        )
    torch.testing.assert_close(other.weight, plain.weight, atol=1e-4, rtol=0)


def test_masters_follow_training_that_happens_between_steps():
    point = Point(dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(point.parameters(), 1e-6, momentum=0.9)
    unlearner = Unlearner(point, optimizer)
    point.b.data += 1
    unlearner.step(lambda: point()[0], lambda: point()[1])
    assert point.b.tolist() == [1, 1]
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[point.b]["momentum_buffer"].dtype == torch.bfloat16


def test_an_optimiser_that_fails_takes_the_amplified_move_back():
    def interrupt(*_):
        raise KeyboardInterrupt

    optimizer = torch.optim.SGD((point := Point()).parameters(), 0.1)
    optimizer.register_step_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        Unlearner(point, optimizer).step(lambda: point()[0], lambda: point()[1])
    assert not point().any()
