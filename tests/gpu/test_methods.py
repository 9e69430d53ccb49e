"""The methods, with their model or input on a GPU, against themselves on the CPU."""

import copy
import pickle
import runpy
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.serve.embeddings.conftest import make_pairs  # noqa: F401


def hallucination_if_installed():
    return pytest.importorskip("stanchion.audit.hallucination")


def test_the_detector(gpu, launches, small_model, small_tokenizer):
    Detector = hallucination_if_installed().Detector

    def detect(model):
        detector = Detector(
            model, fast=True, tokenizer=small_tokenizer, samples=3, max_tokens=6, instruction=""
        )
        given = detector.score("Where?", response="In Rome", samples=["In Rome", "Oslo", "", "No"])
        return [given.avg_wd, given.eigen_wd, given.response_wd, detector.score("Why?").avg_wd]

    assert detect(small_model().to(gpu)) == pytest.approx(detect(small_model()), rel=1e-3)
    assert launches == {"fill_costs", "transport"}


def test_scores_from_states(gpu, launches):
    score_states = hallucination_if_installed().score_states

    clouds = torch.randn(4, 6, 200, generator=torch.Generator().manual_seed(0))
    found, expected = score_states(clouds.to(gpu)), score_states(clouds)
    assert (found.avg_wd, found.eigen_wd) == pytest.approx(
        (expected.avg_wd, expected.eigen_wd), 1e-5
    )
    assert launches == {"fill_costs", "transport"}


@pytest.mark.parametrize("fits", [True, False])
def test_the_editor(
    gpu, launches, small_model, small_tokenizer, ordinary_text, facts, monkeypatch, fits
):
    pytest.importorskip("rapidfuzz")
    from stanchion.repair.editing import Descent, Editor

    def change(model):
        options = {"tokenizer": small_tokenizer, "text": ordinary_text, "cache": False}
        before = copy.deepcopy(model).cpu().state_dict()
        editor = Editor(model, grow=False, descent=Descent(max_steps=2), **options)
        editor.add(facts[:3])
        editor.remove(facts[1:2])
        return torch.cat([(w.cpu() - before[k]).ravel() for k, w in model.state_dict().items()])

    if not fits:
        monkeypatch.setattr(torch.linalg, "cholesky_ex", Mock(side_effect=torch.OutOfMemoryError))
    found, expected = change(small_model().to(gpu)), change(small_model())
    assert (found - expected).norm() < 0.01 * expected.norm()
    assert launches == ({"sweep", "plan"} if fits else set())


def test_a_model_grows_where_it_is(gpu, small_model, small_tokenizer, ordinary_text, facts):
    pytest.importorskip("rapidfuzz")
    from stanchion.repair.editing import Descent, Editor

    def weights(model):
        options = {"tokenizer": small_tokenizer, "text": ordinary_text, "cache": False}
        Editor(model, grow=True, descent=Descent(max_steps=2), **options).add(facts[:2])
        return torch.cat([weight.cpu().ravel() for weight in model.state_dict().values()])

    found, expected = weights(small_model().to(gpu)), weights(small_model())
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("options", [{}, {"whiten": True}])
def test_the_adapter(gpu, launches, make_pairs, options):  # noqa: F811
    from stanchion.serve.embeddings import Adapter

    new, old = make_pairs(200)
    there = [torch.from_numpy(rows).to(gpu) for rows in (new, old)]
    adapter, twin = Adapter(**options).fit(*there), Adapter(**options).fit(new, old)
    assert launches == {"cross_covariances", "polar"}
    found = adapter.transform(there[0])
    assert (found.device, found.dtype) == (gpu, torch.float32)
    np.testing.assert_allclose(found.cpu(), twin.transform(new), atol=1e-3)
    np.testing.assert_allclose(found.cpu(), adapter.transform(new), atol=1e-5)
    there[0][7] = 0
    with pytest.raises(ValueError, match="row 7"):
        adapter.transform(there[0])


def test_a_pickled_adapter_needs_no_gpu(gpu, launches, make_pairs):  # noqa: F811
    from stanchion.serve.embeddings import Adapter

    new, old = make_pairs(200)
    adapter = Adapter().partial_fit(*(torch.from_numpy(rows).to(gpu) for rows in (new, old)))
    assert pickle.loads(pickle.dumps(adapter)).transform(new).shape == old.shape
    assert not launches


def test_the_nodes(gpu, launches):
    from stanchion.train.epidemic import Plan, simulate

    build = runpy.run_path(Path(__file__).parents[1] / "train/epidemic/sample_app.py")["build"]

    def train(device):
        nodes = [build(k, noisy=False) for k in range(4)]
        nodes = [replace(node, model=node.model.to(device)) for node in nodes]
        simulate(nodes, Plan(5, 1, 2, 3, 1), attack="sign_flip")
        return [node.model[0].weight.detach().cpu() for node in nodes]

    torch.testing.assert_close(train(gpu), train("cpu"))
    assert launches == {"squared_distances", "trimmed_means"}
