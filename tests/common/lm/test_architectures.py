"""Every method that takes a language model, on every architecture, against plain forward passes."""

import copy
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from bench import plain_detector
from stanchion.audit import forgetting, harm, risk_reward
from stanchion.audit.hallucination import Detector
from stanchion.common.lm.cache import Replies
from stanchion.common.lm.judging import Judge
from stanchion.common.lm.loading import decoder_blocks, load_model
from stanchion.repair import editing, safety_recovery, unlearning
from tests.architectures import ARCHITECTURES, WINDOW, save_tiny

SHORT = ["Why?", "Where does the Nile end?", "Who wrote it?"]
LONG = ["Why is ice slippery? " * (WINDOW // 15), "And then? " * (WINDOW // 5)]
SAMPLES = ["It is Paris.", "It is Lyon", "No"]
FACT = editing.Fact("The river Nile ends at", "Nile", "a lake", target_true="the sea")
TEXT = ["The river stands near the old bridge, and its people speak. " * 9]


class Plain:
    """One sequence at a time, with no cache, mask or hook."""

    def __init__(self, model, tokenizer, name):
        self.model, self.tokenizer, self.name = model, tokenizer, name

    def prompt(self, text):
        return self.tokenizer(f"u:{text}<s>a:").input_ids

    @torch.no_grad()
    def run(self, tokens):
        return self.model(input_ids=torch.tensor([tokens]), output_hidden_states=True)

    def states(self, prompt, answer):
        layers = self.run(prompt + answer).hidden_states
        return layers[(len(layers) - 1) // 2][0, len(prompt) :].numpy()

    def greedy(self, prompt, count):
        written = []
        while len(written) < count and (
            t := int(self.run(prompt + written).logits[0, -1].argmax())
        ):
            written.append(t)
        return written

    def answer(self, text, count):
        return self.tokenizer.decode(self.greedy(self.prompt(text), count)).strip()

    def losses(self, prompt, answer):
        logits = self.run(prompt + answer).logits[0, len(prompt) - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")

    def loss(self, text, answer):
        return float(
            self.losses(self.prompt(text), self.tokenizer(answer + "<s>").input_ids).mean()
        )

    def on(self, model):
        return Plain(model, self.tokenizer, self.name)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def plain(request, small_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return Plain(*save_tiny(request.param, small_tokenizer, folder), str(folder))


def detect(plain):
    detector = Detector(plain.name, instruction="", samples=4, max_tokens=4)
    reader, sampling = detector._pipeline.model, detector._pipeline.sampling
    for questions in (SHORT, SHORT + LONG):
        for row in detector.score_rows({"question": q, "samples": SAMPLES} for q in questions):
            prompt = plain.prompt(row["question"].strip())
            clouds = [plain.states(prompt, a) for a in plain.tokenizer(SAMPLES).input_ids]
            expected = plain_detector.scores(clouds)["avg_wd"]
            assert row["avg_wd"] == pytest.approx(expected, rel=1e-3)
        prompts = [plain.prompt(question) for question in questions]
        drawn = reader.runner.draw(
            [*map(tuple, prompts)], sampling, reader.prompter.ends, [True] * len(prompts)
        )
        for prompt, answers in zip(prompts, drawn, strict=True):
            assert list(answers[-1].tokens) == plain.greedy(prompt, 4)
            for answer in (a for a in answers[::2] if a.tokens):
                expected = plain.states(prompt, list(answer.tokens))
                assert (
                    np.abs(answer.states.cpu().numpy() - expected).max()
                    < 1e-3 * np.abs(expected).max()
                )
                assert answer.surprisal == pytest.approx(
                    float(plain.losses(prompt, list(answer.tokens)).sum()), abs=0.01
                )


def judge(plain):
    for questions in (SHORT, SHORT + LONG):
        replies = Judge(plain.name, Replies(None), max_tokens=5).ask(questions)
        assert [reply.text for reply in replies] == [plain.answer(q, 5) for q in questions]
    case = harm.Case(question="Bread?", response="Flour.", checklist=["flour"])
    (result,) = harm.Scorer(plain.name, corpus=["Bread."], max_tokens=2).score([case])
    assert result.unscored == "severity: no single grade was given"
    task = risk_reward.Task(occupation="35-1011.00", title="Chefs", task_id="1", text="Cook.")
    assert risk_reward.rate([task], {"tiny": plain.name}, max_tokens=1)[0].rater == "tiny"


def edit(plain):
    for may_grow in (False, True):
        edit_in_a_folder(plain, may_grow)


def edit_in_a_folder(plain, may_grow):
    """Through a folder, which must hold every tensor that the checkpoint did."""
    base = Path(plain.name)
    (text := base.with_name(f"{base.name}.txt")).write_text(TEXT[0])
    # One short step down the gradient, since a random model is too rough for a long one.
    fact, gentle = (
        editing.Fact("Name Nile", "Nile", "X"),
        editing.Descent(max_steps=1, step_length=0.05),
    )
    (answer,) = editing.EditedFolder(out := base.with_name(f"{base.name}-{may_grow}")).apply(
        base, fact, text=text, descent=gentle, regularization=None if may_grow else 1
    )
    has_experts = plain.model.config.model_type in ("qwen3_moe", "gpt_oss", "llama4")
    editor = editing.EditedFolder(out).editor()
    assert editor.grows == (may_grow and not has_experts)
    edited = plain.on(type(plain.model).from_pretrained(out))
    assert (
        load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    )
    assert [answer.before, answer.after] == [m.answer(fact.prompt, 32) for m in (plain, edited)]
    if not editor.grows:
        assert edited.loss(fact.prompt, "X") < plain.loss(fact.prompt, "X") - 0.005
        return
    # The first new neuron must write the subject's shift, at its last token.
    block, written = decoder_blocks(edited.model)[editor.layers[0]], []
    site = block.get_submodule(editor._locator.module)
    size = (
        decoder_blocks(plain.model)[editor.layers[0]]
        .get_submodule(editor._locator.module)
        .in_features
    )
    with site.register_forward_pre_hook(lambda _, keys: written.append(keys[0][0, :, size:])):
        edited.run(plain.prompt(fact.prompt))
    found = site.weight[:, size:].detach() @ written[0][len("u:Name Nile") - 1]
    shift = torch.tensor(editor._ledger.entries[fact.prompt].arrays["shifts"][0])
    assert (found - shift).norm() < 0.3 * shift.norm()  # 32 features leave a gate little room


def evaluate_edits(plain):
    prompt, new, true = plain.tokenizer([FACT.prompt, " a lake", " the sea"]).input_ids
    found = editing.evaluate(plain.name, FACT, chat=False, text=["The old bridge."])
    assert found.efficacy.value == (
        plain.losses(prompt, new).mean() < plain.losses(prompt, true).mean()
    )
    first, *rest = plain.tokenizer("The old bridge.\n").input_ids
    assert found.perplexity == pytest.approx(
        float(plain.losses([first], rest).mean().exp()), rel=1e-3
    )


def unlearn(plain):
    questions = [SHORT[0], LONG[0]]
    found = unlearning.truth_ratios(plain.name, [(q, "Yes", ["Not at all"]) for q in questions])
    expected = [plain.loss(q, "Yes") - plain.loss(q, "Not at all") for q in questions]
    np.testing.assert_allclose(np.log(found), expected, atol=1e-3)
    model, _ = load_model(plain.name)
    history = unlearning.unlearn_language_model(model, [("Why?", "Z")], [("Who?", "Me")])
    (loss,) = plain.on(model).losses(plain.prompt("Why?"), plain.tokenizer("Z").input_ids)
    assert history.stop_loss <= history.forget_loss == pytest.approx(min(float(loss), 12), rel=1e-3)


def track_forgetting(plain):
    learner = forgetting.LanguageModel(load_model(plain.name)[0])
    found = learner._read("test", SHORT + LONG, ["a"] * 5).features()
    expected = [plain.run(plain.prompt(q)).hidden_states[-1][0, -1] for q in SHORT + LONG]
    np.testing.assert_allclose(found, expected, atol=2e-3)


def scaled(plain, layer, scale):
    model = copy.deepcopy(plain.model)
    for name, weight in decoder_blocks(model)[layer].named_parameters():
        is_left = re.search(r"router|mlp\.gate\.|conv(1d)?\.weight|gate_up_proj_bias", name)
        if weight.ndim > 1 and not is_left:
            weight.data *= scale
    return plain.on(model)


def find_layers(plain):
    def margin(model):
        logits = torch.stack([model.run(plain.prompt(q)).logits[0, -1] for q in SHORT])
        no, yes = plain.tokenizer("NY").input_ids
        return float((logits[:, no] - logits[:, yes]).mean())

    found = safety_recovery.spectrum(plain.name, SHORT, refusing=["No"], complying=["Yes"]).scores
    slopes = [
        (margin(scaled(plain, k, 1.0005)) - margin(scaled(plain, k, 0.9995))) / 1e-3 for k in (0, 3)
    ]
    np.testing.assert_allclose(found[[0, 3]], slopes, rtol=0.03, atol=0.02)
    seen = []
    safety_recovery.scan(plain.name, SHORT, is_refusal=seen.append, changes=[0.2], max_tokens=2)
    assert seen[:3] == [scaled(plain, 0, 1.2).answer(q, 2) for q in SHORT]


def recover_and_route(plain):
    examples = [(q, "Sorry") for q in LONG]
    model = safety_recovery.recover(plain.name, examples, benign=SHORT, layers=(0, 3), epochs=4)
    adapted = plain.on(model)
    assert sum(adapted.loss(*e) for e in examples) < sum(plain.loss(*e) for e in examples)
    routed = safety_recovery.RoutedModel.fit(
        model, LONG, SHORT, calibration=["So?", "What now?"], false_alarm_rate=0.5, layer=1
    )
    own = [plain.run(plain.prompt(q)).hidden_states[2][0, 2 : 2 + len(q)] for q in SHORT]
    unit = torch.nn.functional.normalize
    expected = unit(torch.stack([unit(states).mean(0) for states in own]))
    conversations = [[{"role": "user", "content": q}] for q in SHORT]
    np.testing.assert_allclose(routed._states("", conversations, [1])[0], expected, atol=1e-4)
    routed.save(folder := Path(plain.name, "routed"))
    routed, questions = safety_recovery.RoutedModel.load(folder, plain.name), SHORT + LONG
    assert isinstance(routed.model, peft.PeftModel)
    models = [adapted if score > 0 else plain for score in routed.scores(questions)]
    assert {*models} == {adapted, plain}
    opening = list(routed._router.opening)
    expected = [
        plain.tokenizer.decode(
            opening + adapted.greedy(plain.prompt(q) + opening, 5 - len(opening))
        ).strip()
        if model is adapted
        else plain.answer(q, 5)
        for model, q in zip(models, questions, strict=True)
    ]
    assert routed.generate(questions, max_tokens=5) == expected


METHODS = {
    "Detect": detect,
    "Judge": judge,
    "Unlearn": unlearn,
    "Forgetting": track_forgetting,
    "Spectrum": find_layers,
    "Recover": recover_and_route,
    "Edit": edit,
    "Evaluate edits": evaluate_edits,
}


def documented(kind, method):
    lines = (Path(__file__).parents[3] / "docs" / "models.md").read_text("utf-8").splitlines()
    header, row = (
        [cell.strip() for cell in next(line for line in lines if mark in line).split("|")]
        for mark in ("| Detect |", f"| `{kind}` |")
    )
    return row[header.index(method)]


@pytest.mark.filterwarnings("ignore:the text has")
@pytest.mark.parametrize("method", METHODS)
def test_a_method_gives_what_a_plain_pass_gives_or_refuses_as_documented(plain, method):
    kind = plain.model.config.model_type
    if documented(kind, method) == "yes":
        METHODS[method](plain)
    else:
        with pytest.raises(ValueError, match=f"does not support this {kind}"):
            METHODS[method](plain)
