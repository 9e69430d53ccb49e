import pytest
import torch

from stanchion.common.lm.products import quick_products

CPU = torch.device("cpu")


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(400,), (1, 3, 400), (2, 40, 400), (0, 400)])
def test_a_linear_layer_gives_what_float64_does(shape, bias):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(400, 500, bias), torch.randn(*shape, 2)[..., 0]
    with torch.no_grad(), quick_products(CPU):
        found = layer(inputs)
    torch.testing.assert_close(found, layer.double()(inputs.double()).float())


def test_weights_that_lie_the_other_way_give_it_too():
    torch.manual_seed(0)
    parts = torch.randn(500), torch.randn(40, 400), torch.randn(400, 500) / 20
    with torch.no_grad(), quick_products(CPU):
        found = torch.addmm(*parts)
    torch.testing.assert_close(found, torch.addmm(*(part.double() for part in parts)).float())


def test_gradients_still_flow():
    layer = torch.nn.Linear(400, 500)
    with torch.no_grad(), quick_products(CPU), torch.enable_grad():
        layer(torch.ones(2, 400)).sum().backward()
    assert (layer.weight.grad == 2).all()
