"""The methods that ROSU is compared with, each as one step on a forget and a retain batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

Loss = Callable[[], Tensor]
NPO_BETA = 0.1


def descend_on(optimizer: torch.optim.Optimizer, loss: Tensor, masks: Any = None) -> None:
    optimizer.zero_grad()
    loss.backward()
    for parameter, mask in (masks or {}).items():
        parameter.grad *= mask
    optimizer.step()


def npo_loss(losses: Tensor, original: Tensor) -> Tensor:
    """Both are negative log probabilities of whole answers."""
    return -2 / NPO_BETA * logsigmoid(NPO_BETA * (losses - original)).mean()


def salient_half(parameters: list[Tensor], forget_loss: Tensor) -> dict[Tensor, Tensor]:
    sizes = [part.abs() for part in torch.autograd.grad(forget_loss, parameters)]
    median = torch.cat([size.ravel() for size in sizes]).median()
    return {parameter: size > median for parameter, size in zip(parameters, sizes, strict=True)}


def min_max_step(
    optimizer: torch.optim.Optimizer, forget: Loss, retain: Loss, radius: float, growth: float = 0.0
) -> float:
    """The retain gradient at θ + ρ·g_f/‖g_f‖. Returns the retain loss there.

    With `growth` it is amplified as ROSU is, but along the forget gradient itself.
    """
    parameters = [p for p in optimizer.param_groups[0]["params"] if p.requires_grad]
    ascent = torch.autograd.grad(loss := forget(), parameters)
    size = max(float(torch.nn.utils.get_total_norm(ascent)), 1e-30)
    start = [parameter.detach().clone() for parameter in parameters]
    for parameter, part in zip(parameters, ascent, strict=True):
        parameter.data.add_(part, alpha=radius / size)
    optimizer.zero_grad()
    (surrogate := retain()).backward()
    for parameter, before, part in zip(parameters, start, ascent, strict=True):
        parameter.data.copy_(before + part / size * (growth * loss.detach() / size))
    optimizer.step()
    return surrogate.item()
