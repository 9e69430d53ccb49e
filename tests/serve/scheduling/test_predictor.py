from pathlib import Path

import numpy as np
import pytest

from stanchion.serve.scheduling import LengthPredictor

FIXTURE = Path(__file__).parents[2] / "fixtures" / "length_history_v1.safetensors"
STORY = "Write a long story for children, with a happy ending, about a dog and the number {}"
SUM = "Answer with one word only and do not explain your answer: is {} an even number?"


def taught(embedder="hashed", **options):
    predictor = LengthPredictor(embedder, **options)
    for k in range(15):
        predictor.learn(STORY.format(k), 500 + k)
        predictor.learn(SUM.format(k), 1 + k)
    return predictor


@pytest.mark.parametrize(
    "embedder", ["hashed", "minilm", lambda text: ["dog" in text, "?" in text]]
)
def test_similar_prompts_predict_and_a_strange_one_gets_the_whole_history(embedder):
    predictor = taught(embedder, method="paper")
    assert predictor.predict(STORY.format(9)).min() >= 500
    assert predictor.predict(SUM.format(9)).max() <= 15
    assert len(predictor.predict("Bonjour tout le monde")) == 30


def test_words_and_settings_predict_without_a_near_neighbour():
    predictor, rng = LengthPredictor(), np.random.default_rng(0)

    def request(word, system):
        text = " ".join([*(f"w{k}" for k in rng.integers(5000, size=12)), word])
        return predictor.features(text, system=system, input_tokens=20)

    cases = {
        ("essay", None): 800,
        ("name", None): 80,
        ("essay", "Terse."): 100,
        ("name", "Terse."): 10,
    }
    for _ in range(150):
        for case, length in cases.items():
            predictor.learn(request(*case), round(length * rng.lognormal(0, 0.2)))
    for case, length in cases.items():
        assert length / 2 < np.median(predictor.predict(request(*case))) < 2 * length


def test_a_length_that_is_asked_for_counts_from_the_first_request():
    sizes = ["one word", "two sentences", "a 300-word essay", "2,000 words"]
    for predictor in (LengthPredictor(), taught()):
        guesses = [np.median(predictor.predict(f"Rivers: write {size}.")) for size in sizes]
        assert (np.diff(guesses) > 0).all()


def test_a_learned_history_is_restored(tmp_path):
    taught().save(tmp_path / "history")
    for path in (tmp_path / "history", FIXTURE.with_name("length_history_v2.safetensors")):
        restored, twin = LengthPredictor.load(path), taught()
        for predictor in (restored, twin):
            predictor.learn("A story?", 70)
        np.testing.assert_allclose(
            restored.predict("a long story"), twin.predict("a long story"), atol=1
        )


def test_the_nearest_are_those_of_a_plain_search():
    vectors = np.random.default_rng(0).normal(size=(301, 20))
    predictor = LengthPredictor(nearest=7)
    for length, vector in enumerate(vectors[:300], 1):
        predictor.learn(vector, length)
    cosines = vectors[:300] @ vectors[300] / np.linalg.norm(vectors[:300], axis=1)
    assert predictor.predict(vectors[300]).tolist() == sorted(cosines.argsort()[-7:] + 1)


def test_a_request_that_outlives_its_neighbours_falls_back_on_the_others():
    predictor = taught(method="paper")
    assert predictor.predict(SUM.format(9), longer_than=20).tolist() == [*range(500, 515)]
    assert not len(predictor.predict(SUM.format(9), longer_than=514))


def test_only_the_latest_are_kept_and_many_are_thinned_to_quantiles():
    predictor = LengthPredictor(None, capacity=1280)
    for length in range(2000):
        predictor.learn("ignored", length)
    assert len(predictor) == 1280
    assert predictor.predict().tolist() == [*range(725, 2000, 10)]


def test_a_truncated_answer_counts_as_a_longer_one():
    predictor = taught(None)
    predictor.learn(None, 100, truncated=True)
    assert 100 not in predictor.predict()
    assert predictor.predict().tolist().count(507) == 2


def test_many_truncated_answers_keep_the_distributions_shape():
    predictor, rng = LengthPredictor(None), np.random.default_rng(0)
    for _ in range(600):
        predictor.learn(None, int(rng.integers(2, 1000)))
        for _ in range(2):
            predictor.learn(None, 1, truncated=True)
    assert np.quantile(predictor.predict(), [0.25, 0.75]) == pytest.approx([250, 750], abs=100)


def test_a_restored_history_goes_on_as_the_original_and_holds_no_text(tmp_path):
    original = taught(capacity=25, nearest=3)
    original.save(path := tmp_path / "history.safetensors")
    assert b"children" not in path.read_bytes()
    for restored in (LengthPredictor.load(FIXTURE), LengthPredictor.load(path)):
        twin = taught(capacity=25, nearest=3)
        for k in range(5):
            for prompt in (STORY.format(9), SUM.format(9), "a dog", None):
                assert np.array_equal(restored.predict(prompt), twin.predict(prompt))
            restored.learn(STORY.format(k), 900)
            twin.learn(STORY.format(k), 900)
    with pytest.raises(ValueError, match="made with the embedder hashed, not None"):
        LengthPredictor.load(path, embedder=None)


@pytest.mark.parametrize("prompt", ["", " ", "\ud800", "語" * 10**6, "a " * 10**6], ids=range(5))
def test_any_text_has_an_embedding(prompt):
    assert np.isfinite(taught().embed(prompt)).all()


def test_a_bad_call_teaches_nothing():
    predictor = taught()
    with pytest.raises(ValueError, match="output_tokens must be"):
        predictor.learn("text", -1)
    with pytest.raises(ValueError, match="must be 64 finite numbers"):
        predictor.learn([1, 2], 5)
    assert len(predictor) == 30
