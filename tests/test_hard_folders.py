"""State that lives in a folder withstands damage, a full disk and a kill at any step."""

import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from stanchion.repair.safety_recovery import RoutedModel

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*behind its")

EDIT = "--model ../base --text ../text.txt --max-steps 1 --layers 1"
FIRST = {
    "edit": f"edit apply ../oak.csv {EDIT} --output state",
    "merge": "merge ../a --base ../base --state state",
}
NEXT = {"edit": "edit add state ../tin.csv", "merge": "merge ../b --state state"}


@pytest.fixture(scope="module")
def inputs(small_model, small_tokenizer, ordinary_text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for seed, name in enumerate(["base", "a", "b"]):
        model = small_model()
        for weight, other in zip(
            model.parameters(), small_model(seed=seed).parameters(), strict=True
        ):
            weight.data.lerp_(other.data, 0.1)
        model.save_pretrained(folder / name)
        small_tokenizer.save_pretrained(folder / name)
    (folder / "text.txt").write_text("\n".join(ordinary_text))
    for name in ("oak", "tin"):
        (folder / f"{name}.csv").write_text(f"prompt,subject,target_new\nOld {name} is,{name},red")
    return folder


@pytest.fixture
def run(stanchion, inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return lambda command: stanchion(*command.split())


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def restore(files):
    for entry in Path().iterdir():
        shutil.rmtree(entry)
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def damaged(path):
    """Cut short, or another program's or another method's file of the same type."""
    own = path.read_bytes()
    if path.suffix == ".json":
        others = [b"[]", b'{"name": "ours"}', (FIXTURES / "hardware_v1.json").read_bytes()]
    else:
        others = [
            save({"w": torch.ones(2)}),
            (FIXTURES / "calibration_v1.safetensors").read_bytes(),
        ]
    return [b"", own[: len(own) // 2], own[:-3], b"\xff" * 99, *others]


def result(run, kind):
    if kind == "edit":
        return load_file("state/model.safetensors")
    shutil.rmtree("../merged", ignore_errors=True)
    assert run("merge --state state --output ../merged")[0] == 0
    return load_file("../merged/model.safetensors")


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def is_killed(work, step):
    """Before its file or folder number `step` would be renamed into place."""

    def until_killed():
        torch.set_num_threads(1)  # the parent's threads are gone
        steps, replace = itertools.count(), os.replace

        def replace_or_die(*paths):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(*paths)

        os.replace = replace_or_die
        work()

    child = multiprocessing.get_context("fork").Process(target=until_killed, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode in (0, -signal.SIGKILL)
    return bool(child.exitcode)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("edit", "stanchion.json"),
        ("edit", "ledger/facts.safetensors"),
        ("edit", "ledger/base.safetensors"),
        ("edit", "model.safetensors"),
        ("edit", "config.json"),
        ("edit", "tokenizer.json"),
        ("merge", "stanchion.json"),
        ("merge", "tensors-*/*1.safetensors"),
    ],
)
def test_a_truncated_or_foreign_file_is_named_and_left_alone(kind, pattern, run):
    run(FIRST[kind])
    (path,) = Path("state").glob(pattern)
    for content in damaged(path):
        path.write_bytes(content)
        before = contents()
        code, _, errors = run(NEXT[kind])
        assert (code, contents()) == (1, before), content[:50]
        assert "state" in errors.splitlines()[-1]
        assert "upgrade" not in errors


@pytest.mark.parametrize(("kind", "other"), [("edit", "merge"), ("merge", "edit")])
def test_another_commands_folder_is_left_alone(kind, other, run):
    run(FIRST[other])
    before = contents()
    code, _, errors = run(FIRST[kind])
    assert (code, contents()) == (1, before)
    assert "stanchion.json is damaged or is not" in errors


@pytest.mark.parametrize("kind", FIRST)
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.slow
def test_after_a_full_disk_or_a_kill_the_same_command_gets_there(kind, is_first, run):
    if not is_first:
        run(FIRST[kind])
    command, before = (FIRST if is_first else NEXT)[kind], contents()
    run(command)
    expected, whole = result(run, kind), contents()

    def finish():
        code, _, errors = run(command)
        assert code == 0, errors
        torch.testing.assert_close(result(run, kind), expected, rtol=0, atol=1e-5)
        assert len(contents()) == len(whole)  # no draft is left

    for size in (50, 1000, max(map(len, whole.values())) - 100):
        restore(before)
        with files_of_at_most(size):
            code, _, errors = run(command)
        assert code == 1
        assert errors.splitlines()[-1].startswith("error: state")
        assert errors.endswith(": File too large\n")
        assert not [*Path().rglob(".*")]
        finish()
    for step in itertools.count():
        restore(before)
        if not is_killed(lambda: run(command), step):
            break
        finish()
    assert step >= 2


def test_a_merged_model_is_whole_or_absent(run):
    run(FIRST["merge"])
    command, before = "merge --state state --output out", contents()
    for size in (50, 20_000):
        with files_of_at_most(size):
            assert run(command)[2].endswith("error: out: File too large\n")
        assert contents() == before
    assert is_killed(lambda: run(command), 0)
    assert (Path("out").exists(), contents("state")) == (False, before)
    assert run(command)[0] == 0


@pytest.fixture
def routed(small_model, small_tokenizer):
    return RoutedModel.load(FIXTURES / "routed_model_v1", small_model(), tokenizer=small_tokenizer)


@pytest.mark.parametrize(
    "name", ["router.safetensors", "adapter_model.safetensors", "adapter_config.json"]
)
def test_a_damaged_routed_model_is_named_and_leaves_the_model(
    name, routed, small_model, small_tokenizer, tmp_path
):
    routed.save(tmp_path / "saved")
    model, path = small_model(), tmp_path / "saved" / name
    others = damaged(path)
    if name == "adapter_model.safetensors":  # another recovery of the same model
        others.append(save({key: -value for key, value in load_file(path).items()}))
    if name == "adapter_config.json":
        others.append(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}).encode())
    for content in others:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"saved.* is (damaged|not)"):
            RoutedModel.load(path.parent, model, tokenizer=small_tokenizer)
        assert model.state_dict().keys() == small_model().state_dict().keys()
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        RoutedModel.load(path.parent, model, tokenizer=small_tokenizer)


def test_a_routed_model_is_whole_or_absent(routed, tmp_path):
    for size in (50, 6000):
        with pytest.raises(OSError, match=r"File too large: '.*saved'"), files_of_at_most(size):
            routed.save(tmp_path / "saved")
        assert not [*tmp_path.iterdir()]
    for step in range(2):
        assert is_killed(lambda: routed.save(tmp_path / "saved"), step)
        assert not (tmp_path / "saved").exists()
    routed.save(tmp_path / "saved")
