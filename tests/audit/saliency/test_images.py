import json
import os

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from skimage import data

from stanchion import Request, Sampling
from stanchion.audit import saliency
from stanchion.audit.saliency._defaults import DESCRIBER


def box(top, bottom, left, right, shape=(60, 80)):
    mask = np.zeros(shape, bool)
    mask[top:bottom, left:right] = True
    return mask


MASKS = {"red": box(5, 25, 5, 30), "green": box(40, 50, 10, 20)}
CUP = box(18, 287, 172, 411, (400, 600))


@pytest.fixture
def picture():
    pixels = np.full((60, 80, 3), 90, np.uint8)
    pixels[MASKS["red"]], pixels[MASKS["green"]] = (255, 0, 0), (0, 255, 0)
    return pixels


def notices_red(image):
    return "red" if (np.asarray(image)[..., 0] > 200).any() else "grey"


def embed(texts):
    return [[text == "red", text == "grey"] for text in texts]


def test_only_what_is_described_matters(picture):
    masks = MASKS | {"none": box(0, 0, 0, 0), "wall": box(0, 60, 0, 60)}
    scene = saliency.Explainer(notices_red, detector=lambda _: masks, embedder=embed).explain(
        picture
    )
    found = [
        (each.name, each.score.shift, each.score.control, each.score.verdict)
        for each in scene.objects
    ]
    assert found == [("red", 1, 0, "clear"), ("green", 0, 0, "within noise")]
    assert scene.skipped == {"none": "is empty", "wall": "covers 75% of the image"}
    assert len(scene.plot().axes[0].texts) == 2


def test_the_control_is_as_large_and_touches_no_object(picture):
    removed = []

    def remover(image, mask):
        removed.append(mask)
        return image

    saliency.Explainer(notices_red, remover=remover, embedder=embed).explain(picture, MASKS)
    assert [mask.sum() for mask in removed] == [500, 500, 100, 100]
    assert not ((removed[1] | removed[3]) & (MASKS["red"] | MASKS["green"])).any()


def test_the_control_spares_a_large_object_and_needs_room(picture):
    removed = []
    explainer = saliency.Explainer(
        notices_red, remover=lambda i, m: removed.append(m) or i, embedder=embed
    )
    explainer.explain(picture, {"dog": MASKS["green"], "bus": box(0, 60, 25, 80)})
    assert not removed[1][:, 25:].any()
    halves = {"left": box(0, 60, 0, 40), "right": box(8, 60, 40, 80)}
    assert [each.score.control for each in explainer.explain(picture, halves).objects] == [None] * 2


def test_empty_replies_are_counted(picture):
    replies = iter(["red"] * 6 + ["", "<think>hm"] + ["grey"] * 12)
    scene = saliency.Explainer(lambda _: next(replies), embedder=embed).explain(
        picture, {"red": MASKS["red"]}
    )
    assert scene.unscored == 2


def test_maps_of_labels_and_short_runs_are_refused(picture, tmp_path):
    labels = (MASKS["red"] + 2 * MASKS["green"]).astype(np.uint8)
    coloured = Image.fromarray(labels).convert("P")
    coloured.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    explainer = saliency.Explainer(notices_red, embedder=embed)
    for mask in (labels, labels * 127, coloured):
        with pytest.raises(ValueError, match="several labels"):
            explainer.explain(picture, {"all": mask})
    images = [{"id": 1, "file_name": "a.png", "height": 60, "width": 80}]
    short = [{"image_id": 1, "segmentation": {"size": [60, 80], "counts": [10, 10]}}]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": short}))
    with pytest.raises(ValueError, match="add up to 4,800"):
        saliency.read_masks(tmp_path / "coco.json", "a.png")


def test_edited_images_need_no_masks_and_descriptions_are_cached(picture, tmp_path):
    calls = []

    def describer(image):
        calls.append(image)
        return notices_red(image)

    for _ in range(2):
        explainer = saliency.Explainer({"red": describer}, embedder=embed, cache=tmp_path / "c")
        (found,) = explainer.explain(picture, edited={"red": picture // 2}).objects
        assert (found.score.shift, found.score.verdict, len(calls)) == (1, "no control", 15)


def test_masks_that_overlap_or_do_not_fit(picture):
    explainer = saliency.Explainer(notices_red, embedder=embed)
    with pytest.warns(UserWarning, match="red and part"):
        explainer.explain(picture, MASKS | {"part": box(5, 9, 5, 9)})
    with pytest.raises(ValueError, match="height and width"):
        explainer.explain(picture, {"red": MASKS["red"].T})
    with pytest.raises(ValueError, match="no object"):
        explainer.explain(picture, {})


def test_masks_as_tools_save_them(tmp_path, picture):
    Image.fromarray(picture).save(image := tmp_path / "photo.png")
    mask = MASKS["red"]
    ones = mask.astype(np.uint8)
    cutout = Image.fromarray(np.dstack([0 * picture, ones * 255]))
    grey = Image.fromarray(ones * 255)
    forms = [grey, grey.convert("RGB"), grey.convert("RGBA"), grey.convert("P"), cutout]
    forms += map(Image.fromarray, (mask, ones, ones.astype(np.uint16) * 65535))
    for k, form in enumerate(forms):
        form.save(tmp_path / f"{k}.PNG")
    packed = coco.encode(np.asfortranarray(ones))
    runs = np.diff(np.flatnonzero(np.diff(mask.T.ravel(), prepend=True, append=True)))
    shapes = [[[5, 5, 30, 5, 30, 25, 5, 25]], [], packed | {"counts": packed["counts"].decode()}]
    shapes += [{"size": [60, 80], "counts": runs.tolist()}]
    annotations = [
        {"image_id": 1, "category_id": 7, "segmentation": s, "bbox": [5, 5, 25, 20]} for s in shapes
    ]
    images = [{"id": 1, "file_name": "val/photo.png", "height": 60, "width": 80}]
    document = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 7, "name": "mat"}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    found = saliency.read_masks([tmp_path, tmp_path / "coco.json"], image)
    assert [*found] == [*"01234567", "mat 1", "mat 2", "mat 3", "mat 4"]
    assert all((each == mask).all() for each in found.values())


def test_a_photograph_is_turned_upright(picture, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(picture)).save(tmp_path / "photo.png", exif=exif)
    scene = saliency.Explainer(notices_red, embedder=embed).explain(tmp_path / "photo.png", MASKS)
    assert (scene.image == picture).all()


def test_a_damaged_photograph_is_named(stanchion, tmp_path):
    Image.fromarray(data.coffee()).save(path := tmp_path / "photo.png")
    path.write_bytes(path.read_bytes()[:999])
    assert "photo.png is damaged" in stanchion("saliency", path)[2]


@pytest.mark.slow
def test_sharing_the_images_pass_changes_no_description():
    from stanchion.audit.saliency._models import LocalDescriber

    describer = LocalDescriber(DESCRIBER, "What is this?", device="cpu")
    processor, image = describer._processor, Image.fromarray(data.coffee())
    inputs = processor(
        text=describer._prompt, images=[image], add_special_tokens=False, return_tensors="pt"
    )
    tokens = describer._model.generate(**inputs, max_new_tokens=8, do_sample=False)
    plain = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    describer._model.generation_config.update(repetition_penalty=50.0, no_repeat_ngram_size=1)
    sampling = Sampling(samples=2, temperature=1e-4, max_tokens=8)
    (replies,) = describer.draw([Request([{"content": [{"image": image}]}], sampling)])
    assert [reply.text for reply in replies] == [plain.strip()] * 2


@pytest.mark.slow
def test_the_command_on_a_real_photograph(stanchion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(data.coffee()).save("coffee.png")
    Image.fromarray(CUP).save("cup.png")
    (cup,) = json.loads(stanchion("saliency", "coffee.png", "--masks", "cup.png", "--json")[1])[
        "objects"
    ]
    assert (cup["name"], cup["score"]["verdict"]) == ("cup", "clear")
    again = "saliency", "coffee.png", "--masks", "cup.png"
    assert "pass --overwrite" in stanchion(*again)[2]
    assert "The noise floor is" in stanchion(*again, "--overwrite")[1]
    assert (tmp_path / "coffee.saliency.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not os.environ.get("STANCHION_TEST_DETECTOR"), reason="see `make test-vision`")
def test_the_detector_loads_by_name():
    explainer = saliency.Explainer(lambda _: "grey", embedder=embed)
    with pytest.warns(UserWarning, match="cup and spoon"):
        scene = explainer.explain(data.coffee())
    cup = next(each.mask for each in scene.objects if each.name == "cup")
    assert (cup & CUP).sum() / (cup | CUP).sum() > 0.9
    assert "dining table" in scene.skipped
    assert [each.name for each in explainer.explain(data.astronaut()).objects] == ["person"]


@pytest.mark.skipif(not os.environ.get("STANCHION_TEST_DETECTOR"), reason="see `make test-vision`")
def test_a_real_server_describes(serve, tmp_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from stanchion import ChatServer

    # A copy that does not cut each image into 17 tiles, which would take minutes.
    AutoModelForImageTextToText.from_pretrained(DESCRIBER).save_pretrained(tmp_path)
    AutoProcessor.from_pretrained(DESCRIBER, do_image_splitting=False).save_pretrained(tmp_path)
    with serve(str(tmp_path)) as url:
        server = ChatServer(url, str(tmp_path), concurrency=1)
        explainer = saliency.Explainer(server, samples=2, temperature=0.7, max_tokens=12)
        scene = explainer.explain(data.coffee(), edited={"all": data.rocket()})
    assert scene.objects[0].score.shift > scene.noise_floor + 0.2
