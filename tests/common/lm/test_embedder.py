import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from stanchion.common.lm.embedder import SentenceModel

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cup.", "The ferry left at seven, with two bicycles on board."]


def assert_as_the_library(name):
    expected = SentenceTransformer(str(name), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(SentenceModel(name, device="cpu")(TEXTS), expected, atol=1e-5)


def test_a_published_model():
    assert_as_the_library(MINILM)


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("max", "cls")]
)
def test_each_pooling_with_a_dense_layer_after_it(mode, tmp_path):
    width = 384 * (1 if isinstance(mode, str) else 2)
    steps = [modules.Transformer(MINILM), modules.Pooling(384, mode), modules.Dense(width, 8)]
    SentenceTransformer(modules=steps, device="cpu").save(str(tmp_path), create_model_card=False)
    assert_as_the_library(tmp_path)
    if mode == "cls":  # as older files say it
        switches = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
        settings = {"word_embedding_dimension": 384, **switches}
        (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(settings))
        assert_as_the_library(tmp_path)
