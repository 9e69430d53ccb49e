import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from stanchion.train.epidemic import Node, Plan, plan, simulate
from stanchion.train.epidemic._attacks import ALIE_FACTORS, combine_under_attack
from stanchion.train.epidemic._plan import draw_peers
from stanchion.train.epidemic._rules import combine, fixed_graph

ATTACKS = ["sign_flip", "foe", "alie", "dissensus"]


def weights(nodes):
    return torch.stack([parameters_to_vector(node.model.parameters()).detach() for node in nodes])


@pytest.mark.parametrize("attack", [None, "sign_flip", "foe"])
def test_rounds_follow_the_papers_algorithm(build, attack):
    nodes, design = [build(k, noisy=False) for k in range(6)], Plan(8, 2, 4, 5, 2)
    model, x = copy.deepcopy(nodes[0].model).double(), weights(nodes).double()
    m = torch.zeros_like(x)
    for number in range(1, 5):
        for i, node in enumerate(nodes):
            vector_to_parameters(x[i].clone(), model.parameters())
            loss = cross_entropy(model(node.data[0][0].double()), node.data[0][1])
            gradient = parameters_to_vector(torch.autograd.grad(loss, [*model.parameters()]))
            m[i] = 0.5 * m[i] + 0.5 * gradient
        stepped, x = x - 0.2 * m, x.clone()
        for i in range(6):
            group = [i, *draw_peers(design, 3, i, number)]
            mean = stepped[[j for j in group if j < 6]].mean(0)
            forged = {None: stepped[i], "sign_flip": -mean, "foe": -2 * mean}[attack]
            rows = torch.stack([stepped[j] if j < 6 else forged for j in group])
            mixed = rows[(rows[:, None] - rows).norm(dim=2).argsort(stable=True)[:, :4]].mean(1)
            x[i] = mixed.sort(0).values[2:4].mean(0)
    simulate(nodes, design, attack=attack, seed=3)
    torch.testing.assert_close(weights(nodes), x.float())


@pytest.mark.parametrize("attack", ATTACKS)
def test_honest_nodes_learn_under_attack(build, attack):
    def loss_with(rule):
        nodes = [build(k, noisy=False) for k in range(7)]
        simulate(nodes, plan(10, 3, 30, peers=7), attack=attack, rule=rule)
        inputs, labels = build(99, noisy=False).data[0]
        return max(cross_entropy(node.model(inputs), labels).item() for node in nodes)

    assert loss_with("nnm_trimmed_mean") < 0.3
    if attack in ("sign_flip", "foe"):
        assert loss_with("mean") > 0.8


@pytest.mark.parametrize(
    ("rule", "expected"), [("cs_plus", 1.4), ("gts", 1.2), ("clipped_gossip", 1.9483)]
)
def test_the_fixed_graph_rules(rule, expected):
    rows = 7 + np.array([[0.0], [3], [100], [1], [2]])
    assert combine(rows, np.array([[1, 2, 3, 4]]), 1, rule) - 7 == pytest.approx(expected, abs=5e-5)
    assert combine(rows, np.array([[1, 2, 3, 4]]), 0, rule) == pytest.approx(rows.mean())


@pytest.mark.parametrize(("nodes", "degree"), [(2, 1), (3, 2), (9, 4), (9, 8), (30, 15), (30, 29)])
def test_the_fixed_graph_is_regular_symmetric_and_connected(nodes, degree):
    edges = np.zeros((nodes, nodes))
    np.put_along_axis(edges, fixed_graph(nodes, degree, 1), 1, axis=1)
    assert (edges == edges.T).all()
    assert (edges.sum(1) - edges.diagonal() == degree).all()
    assert np.linalg.eigvalsh(degree * np.eye(nodes) - edges)[1] > 1e-9


def test_dissensus_undoes_the_plain_mean_and_alie_finds_its_worst_factor():
    rows = np.random.default_rng(0).normal(size=(8, 50))
    drawn, models = np.array([[1, 2, 4, 5], [0, 2, 3, 5], [0, 1, 4, 5], [0, 1, 2, 4]]), rows[:4]
    mean = partial(combine, trim=0, rule="mean")
    np.testing.assert_allclose(combine_under_attack("dissensus", rows, drawn, mean), models)
    centre, spread = models[:3].mean(0), models[:3].std(0, ddof=1)
    result = combine_under_attack("alie", rows, drawn, mean)[0]
    np.testing.assert_allclose(result, centre + 10 * spread * 2 / 5)
    # A rule that drops far rows is hurt most by a factor that it still lets in.
    gts = partial(combine, trim=2, rule="gts")
    tried = [np.vstack([models[:3], centre + z * spread]) for z in ALIE_FACTORS]
    harms = [np.linalg.norm(gts(t, np.array([[1, 2, 3, 3]])) - centre) for t in tried]
    result = combine_under_attack("alie", rows, drawn, gts)[0]
    assert np.linalg.norm(result - centre) == pytest.approx(max(harms))
    assert len(set(np.round(harms, 6))) > 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attack", ATTACKS)
def test_attacks_on_huge_models_stay_finite(attack):
    rows, drawn = np.float32([[3e38], [2e38], [0], [0]]), np.array([[1, 2], [0, 2]])
    results = combine_under_attack(attack, rows, drawn, partial(combine, trim=0, rule="mean"))
    assert np.isfinite(results).all()


def test_buffers_and_frozen_parameters_stay_local(build):
    nodes = [build(k) for k in range(3)]
    for k, node in enumerate(nodes):
        node.model[0].bias.requires_grad_(False).fill_(k)
    simulate(nodes, plan(3, 0, 3, peers=2))
    first, _, last = (node.model for node in nodes)
    torch.testing.assert_close(first[0].weight, last[0].weight)
    assert (first[0].bias.tolist(), last[0].bias.tolist()) == ([0] * 8, [2] * 8)
    assert (last[1].running_mean - first[1].running_mean).mean() > 0.3


def test_a_run_depends_on_its_seed_alone_and_leaves_torchs_generator_be(build):
    def run(seed):
        nodes = [build(k) for k in range(4)]
        state = torch.get_rng_state()
        simulate(nodes, plan(5, 1, 6), seed=seed)
        assert torch.equal(state, torch.get_rng_state())
        return weights(nodes)

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_losses_and_local_steps(dtype):
    def node(target):
        model = torch.nn.Linear(1, 1, bias=False, dtype=dtype)
        model.weight.data.zero_()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        return Node(
            model, optimizer, [target], loss=lambda m, t: (m.weight - t) ** 2, local_steps=2
        )

    nodes = [node(4), node(12 + 2**-30)]
    (result,) = simulate(nodes, plan(2, 0, 1))
    assert nodes[0].model.weight.item() == 6 + (dtype == torch.float64) * 0.375 * 2**-30
    assert result.loss == pytest.approx((16 + 4 + 144 + 36) / 4)


def test_a_thousand_nodes_and_pulls_over_the_bound(build):
    nodes, design = [build(k % 5, noisy=False) for k in range(900)], Plan(1000, 100, 1, 8, 2)
    (result,) = simulate(nodes, design, attack="foe")
    met = [np.sum(draw_peers(design, 0, k, 1) >= 900) for k in range(900)]
    assert result.over_bound == np.sum(np.array(met) > 2) > 0


def test_mistakes_are_named(build):
    node, two = build(0), plan(2, 0, 9)
    for nodes, options, message in [
        ([node, node], {}, r"nodes\[1\] shares its model"),
        ([node, build(1, width=4)], {}, r"nodes\[1\] must have the same parameters"),
        ([node, build(1)], {"attack": "foe"}, "nobody to attack"),
        ([node], {"attack": "flip"}, "attack must be one of"),
        ([node], {"rule": "average"}, "rule must be one of"),
        ([replace(node, data=iter(node.data))], {}, "data of node 0 must give batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            simulate(nodes, two, **options)
    with pytest.raises(ValueError, match="optimizer must train parameters of this model"):
        replace(node, optimizer=build(1).optimizer)
    before = weights([node])
    with pytest.raises(FloatingPointError, match="round 1, node 0's own loss is not finite"):
        simulate([replace(node, loss=lambda model, batch: model(batch[0]).sum() / 0)], two)
    assert torch.equal(weights([node]), before)
