import copy
import json

import pytest
import torch

from stanchion.audit.hallucination import Calibration, Detector
from stanchion.common.files.stored import are_one_model
from stanchion.common.lm.fingerprints import fingerprint

TYPES = (torch.float32, torch.bfloat16, torch.float16)


def norm_tuned(model):
    (tuned := copy.deepcopy(model)).model.layers[1].input_layernorm.weight.data *= 1.25
    return tuned


def test_a_model_keeps_its_identity_in_any_float_type_and_a_tuned_one_loses_it(tiny_folder):
    own = [Detector(tiny_folder, dtype=dtype)._settings(True)["weights"] for dtype in TYPES]
    assert all(are_one_model(a, b) for a in own for b in own)
    model = Detector(tiny_folder)._pipeline.model.runner._model
    assert not any(are_one_model(own[0], fingerprint(norm_tuned(model).to(t))) for t in TYPES)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_least_change_of_any_one_value_shows(tiny_model, dtype):
    model, generator = tiny_model(intermediate_size=63).to(dtype), torch.Generator().manual_seed(0)
    seen = [fingerprint(model)]
    for weight in list(model.parameters())[::4]:
        bits = weight.data.view(-1).view(torch.int16)
        bits[2 * torch.randint(len(bits) // 2, (), generator=generator)] ^= 1
        seen.append(fingerprint(model))
    assert len(set(seen)) == len(seen)


@pytest.fixture
def detector_of(small_tokenizer):
    return lambda model, **more: Detector(model, tokenizer=small_tokenizer, instruction="", **more)


def test_a_norm_tuned_model_neither_resumes_nor_is_calibrated_as_its_base(
    small_model, detector_of, write_rows, tmp_path
):
    rows = [{"question": "Why?", "samples": ["a", str(k)], "correct": k < 10} for k in range(20)]
    files, model = (write_rows(rows), tmp_path / "scores.jsonl"), small_model()
    detector_of(model).score_file(*files)
    with pytest.raises(ValueError, match="scored with another model"):
        detector_of(norm_tuned(model)).score_file(*files)
    with pytest.raises(ValueError, match="fitted with another model"):
        detector_of(norm_tuned(model), calibration=Calibration.fit(files[1]))


def test_files_with_only_the_signs_still_resume_and_calibrate(
    small_model, detector_of, write_rows, tmp_path
):
    rows = [{"question": "Why?", "samples": ["a", str(k)], "correct": k < 10} for k in range(21)]
    old = list(detector_of(small_model()).score_rows(rows[:20]))
    for row in old:
        row["detector"]["weights"] = (
            "0bbc099bfbd589b2"  # as the first release wrote it for this model
        )
    files = write_rows(rows), write_rows(old, "scores.jsonl")
    assert detector_of(small_model()).score_file(*files).resumed == 20
    mixed = [*map(json.loads, files[1].read_text().splitlines())]
    for calibration in map(Calibration.fit, (old, mixed, mixed[::-1])):
        assert 0 < calibration.predict(old[0]) < 1
        detector_of(small_model(), calibration=calibration)
        with pytest.raises(ValueError, match="another model"):
            detector_of(small_model(seed=1), calibration=calibration)
