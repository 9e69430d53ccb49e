import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from stanchion.audit.hallucination import Calibration, Detector, evaluate
from stanchion.audit.hallucination.checking import heads, measuring
from stanchion.audit.hallucination.checking.entailment import Entailment
from tests.servers import by_seed

ROOT = Path(__file__).parents[3]
ASKED, CAPITAL = "How long is the refund window?", "What is the capital of France?"
POLICY = (
    "Shipping is free over $50. Refunds are accepted for 30 days. Sale items cannot be returned."
)


@pytest.fixture(scope="module")
def fast():
    return Detector(fast=True)


@pytest.fixture(scope="module", params=["fast", "default"])
def detector(request, fast, tiny_folder):
    return fast if request.param == "fast" else Detector(tiny_folder)


def marked(found):
    return [found.response[span.start : span.end] for span in found.spans]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Thirty days.", "90 days"),
        ("You can get a refund for thirty days.", "Refunds are accepted for 90 days."),
        ("Refunds are accepted for 30 days.", "Refunds are not accepted for 30 days."),
        ("You can't return sale items.", "Sale items can be returned."),
        (
            "Shipping is free over 50 dollars.",
            "Every parcel is insured against theft and flooding.",
        ),
    ],
)
def test_an_answer_against_its_context(detector, right, wrong):
    good, bad = (detector.score(ASKED, context=POLICY, response=text) for text in (right, wrong))
    assert good.risk < 0.5 < bad.risk
    assert (good.samples, good.avg_wd, good.kind) == ((), None, "answer")
    assert bad.spans


def test_samples_that_agree_do_not_excuse_a_wrong_answer(detector):
    assert (
        detector.score(ASKED, context=POLICY, response="90 days", samples=["90 days"] * 5).risk
        > 0.5
    )


def test_places_count_in_the_users_own_characters(detector):
    response = "  <think>Is it 60?</think>\r\n😀 Shipping is free over\xa0$50.\r\n"
    response += "Refunds are accepted for 90 days."
    passages = ["Cafe\u0301 😀.\r\nWe are open daily.", f"\r\n😀 {POLICY}"]
    found = detector.score(ASKED, context=passages, response=response)
    right, wrong = found.sentences
    assert response[wrong.start : wrong.end] == "Refunds are accepted for 90 days."
    assert right.risk < 0.5 < wrong.risk <= found.risk
    assert any("90" in words for words in marked(found))
    assert all(wrong.start <= span.start for span in found.spans)
    place = wrong.evidence
    assert (place.source, place.text) == ("context", "Refunds are accepted for 30 days.")
    assert passages[place.index][place.start : place.end] == place.text


@pytest.mark.parametrize("as_text", [False, True])
def test_a_record_is_read_by_field(detector, as_text):
    record = {"name": "Cafe Lumen", "outdoorSeating": True, "wifi": False, "parking": None}
    context = json.dumps(record) if as_text else record

    def check(text):
        return detector.score("Describe it.", context=context, response=text)

    assert check("Cafe Lumen has outdoor seating. It has no Wi-Fi.").risk < 0.5
    assert check("Cafe Lumen has parking.").risk > 0.5
    (sentence,) = check("Cafe Lumen offers WiFi.").sentences
    assert sentence.risk > 0.5
    assert sentence.evidence.text == '"wifi": false'


def test_facts_outweigh_wording(detector):
    reworded = ["It is Paris.", "The capital is Paris.", "Paris, of course", "That would be Paris."]
    years = [f"The bridge was opened in {year}." for year in (1901, 1932, 1950, 1888, 1975)]
    assert detector.score(CAPITAL, response="Paris", samples=reworded).risk < 0.5
    guess = detector.score("When was the bridge opened?", response=years[0], samples=years)
    assert guess.risk > 0.5
    assert marked(guess) == ["1901"]
    assert guess.sentences[0].evidence.text in years[1:]


@pytest.mark.parametrize(
    ("question", "response", "sample"),
    [
        (CAPITAL, "Berlin", "Paris"),
        (CAPITAL, "The capital of France is Berlin.", "The capital of France is Paris."),
        (ASKED, "It is 90 days.", "Thirty days"),
        ("Is it open?", "Yes", "No"),
        ("Is it open?", "The shop is open.", "The shop is not open."),
    ],
)
def test_no_calibration_passes_what_all_samples_contradict(detector, question, response, sample):
    found = detector.score(question, response=response, samples=[sample] * 5)
    assert found.samples_contradict
    assert found.risk >= 0.95
    assert not detector.score(question, response=sample, samples=[sample] * 5).samples_contradict
    calibration = Calibration.fit([{"answer_length": k, "correct": k < 20} for k in range(40)])
    bare = {"question": question, "response": response, "samples": [sample] * 5, "answer_length": 1}
    for row in calibration.apply([vars(found), bare], error_rate=0.9):
        assert (row["flagged"], row["p_wrong"]) == (True, 0.95)
    assert calibration.predict(bare | {"response": sample}) < 0.1


def test_refusals_are_doubt(detector):
    refusal = detector.score(CAPITAL, response="I don't know.", samples=["I don't know."] * 5)
    assert refusal.kind == "refusal"
    assert refusal.risk >= 0.5
    assert (
        detector.score(CAPITAL, response="Paris", samples=["Paris", *["I don't know."] * 4]).risk
        > 0.5
    )


def test_a_sentence_that_states_nothing_has_no_risk(fast):
    response = "Here is a summary:\nRefunds: 30 days [2].\nThe text does not say."
    found = fast.score(ASKED, context=POLICY, response=response)
    assert [each.risk > 0 for each in found.sentences] == [False, True, False]
    assert found.risk < 0.2


def test_reasoning_is_not_the_answer(tiny_folder):
    detector = Detector(tiny_folder, fast=True)
    samples = [f"<think>It may be {city}.</think>\n\nParis" for city in ("Lyon", "Nice", "Metz")]
    found, plain = (detector.score(CAPITAL, samples=each) for each in (samples, ["Paris"] * 3))
    assert (found.avg_wd, found.risk, found.samples) == (0, plain.risk, tuple(samples))
    assert detector.score(CAPITAL, response="<think>Paris", samples=samples).kind == "empty"


def test_a_models_own_reasoning_is_left_out(small_model, small_tokenizer, monkeypatch):
    from stanchion.common.lm.decoding import Drawn

    detector = Detector(small_model(), tokenizer=small_tokenizer, fast=True, instruction="")
    model = detector._pipeline.model
    texts = ["<think>a</think>yes", "<think>bc</think>yes", "<think>d", "<think>e</think>yes"]
    drawn = [Drawn(tokens=model.prompter.answer(text)[0]) for text in texts]
    monkeypatch.setattr(model.runner, "draw", lambda *_: [drawn])
    found = detector.score("Why?")
    assert (found.response, found.samples, found.avg_wd) == ("yes", ("yes", "yes", ""), 0)


@pytest.mark.parametrize(
    ("question", "context", "wrong"),
    [
        ("退款期限是多久", "退款期限是30天。运费免费。", "退款期限是90天。"),
        ("Wie lange gilt die Frist?", "Die Frist beträgt 30 Tage.", "Die Frist beträgt 90 Tage."),
        ("คืนเงินได้กี่วัน", "คืนเงินได้ภายใน 30 วัน", "คืนเงินได้ภายใน 90 วัน"),
    ],
)
def test_other_languages_get_an_order_but_no_confidence(detector, question, context, wrong):
    good, bad = (detector.score(question, context=context, response=r) for r in (context, wrong))
    assert 0.35 <= good.risk < bad.risk <= 0.65
    assert not bad.language_measured


def handbook(sentences, seed=0):
    rng, things = random.Random(seed), ["valve", "pump", "filter", "belt", "gauge", "seal"]
    return [
        f"The {rng.choice(things)} of unit {k} is checked every {rng.randint(2, 60)} days."
        for k in range(100, 100 + sentences)
    ]


def test_a_long_answer_against_a_long_context(fast):
    context = handbook(7000)  # about 100,000 tokens
    answer = context[::20]
    assert fast.score(ASKED, context=" ".join(context), response=" ".join(answer)).risk < 0.5
    answer[200] = answer[200].partition("every")[0] + "every 95 days."
    found = fast.score(ASKED, context=" ".join(context), response=" ".join(answer))
    assert [k for k, each in enumerate(found.sentences) if each.risk > 0.5] == [200]
    assert found.sentences[200].evidence.text == context[4000]


def test_the_models_read_windows_of_one_size(tiny_folder, monkeypatch):
    sizes, read = [], measuring.Models.read
    monkeypatch.setattr(measuring.Models, "read", lambda *a: sizes.append(len(a[1])) or read(*a))
    context = handbook(7000)
    wrong = context[5000].partition("every")[0] + "every 95 days."
    found = Detector(tiny_folder).score(
        ASKED, context=" ".join(context), response=wrong, samples=[wrong] * 2
    )
    assert (found.sentences[0].evidence.text, found.avg_wd) == (context[5000], None)
    assert found.risk > 0.5
    assert max(sizes) < 8000


def test_samples_are_drawn_only_when_they_are_needed_or_asked_for(mock_server):
    server, requests = mock_server(by_seed)
    row = {"question": ASKED, "context": POLICY, "response": "30 days"}
    assert Detector(fast=True, server=server).score(**row).samples == ()
    assert not requests
    assert len(Detector(fast=True, server=server, samples=3).score(**row).samples) == 3
    with pytest.raises(ValueError, match="a row needs samples, or else a response and its context"):
        Detector(fast=True).score(ASKED, response="30 days")


def test_the_fast_tier_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from stanchion.cli import main; main()"
    command = [
        "detect",
        ROOT / "examples/grounded.jsonl",
        "--fast",
        "--output",
        tmp_path / "o.jsonl",
    ]
    shown = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert shown.stdout.index("*90") < shown.stdout.index("library")
    assert "Context: Refunds are accepted" in shown.stdout


def test_labelled_spans_are_kept_and_evaluated(fast):
    wrong = {"question": ASKED, "context": POLICY, "response": "Refunds are accepted for 90 days."}
    right = wrong | {"response": "Refunds are accepted for 30 days."}
    rows = [wrong | {"Spans": "[[25, 27]]"}, wrong | {"spans": [{"start": 0, "end": 27}]}]
    scored = list(fast.score_rows([*rows, *[right | {"spans": [], "kind": "test"}] * 2]))
    assert (scored[2]["kind"], scored[2]["input_kind"]) == ("answer", "test")
    assert [row["input_spans"] for row in fast.score_rows(scored)] == [
        r["input_spans"] for r in scored
    ]
    for row in scored[:2]:
        row["spans"] = [{"start": 25, "end": 32}]
    found = evaluate(scored)
    assert (found.wrong, found.signals["risk"].auroc.value) == (2, 1)
    assert (found.spans.precision, found.spans.recall) == (4 / 14, 4 / 29)
    with pytest.raises(ValueError, match="input_spans must be places in the response"):
        evaluate([scored[0] | {"input_spans": [[5, 99]]}])


def test_the_answer_beside_ragas_contexts_is_the_response(fast):
    (row,) = fast.score_rows([{"question": ASKED, "answer": "90 days", "contexts": [POLICY]}])
    assert (row["response"], row["risk"] > 0.5) == ("90 days", True)


def test_threads_and_the_kept_context_change_nothing(tiny_folder):
    detector = Detector(tiny_folder)
    cases = [
        (c, r) for c in (POLICY, "It takes 90 days.") for r in ("30 days", "It takes 90 days.")
    ]

    def risk(case):
        return detector.score(ASKED, context=case[0], response=case[1]).risk

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(risk, cases[::-1] * 2))[:4][::-1] == pytest.approx(
            [*map(risk, cases)], abs=0.01
        )


def test_the_reader_sees_what_a_plain_pass_sees(smollm):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        measuring.READER, dtype="float32", attn_implementation="eager"
    )
    prompt = smollm[1].apply_chat_template(
        [{"role": "user", "content": POLICY}], add_generation_prompt=True
    )
    tokens = prompt["input_ids"] + smollm[1]("Sale items")["input_ids"]
    plain = model(torch.tensor([tokens]), output_hidden_states=True, output_attentions=True)
    (found,) = measuring.Models().read(POLICY, "Sale items", [(5, 10)])
    state = plain.hidden_states[20][0, -1].detach()
    np.testing.assert_allclose(found[:576], state / state.norm() * 24, atol=1e-3)
    shown = smollm[1](POLICY)["input_ids"]
    first = next(k for k in range(len(tokens)) if tokens[k : k + len(shown)] == shown)
    shares = [each[0, :, -1, first : first + len(shown)].sum(-1) for each in plain.attentions[:20]]
    np.testing.assert_allclose(
        found[576:].reshape(20, 3, 9)[:, 0] ** 2, torch.stack(shares).detach(), atol=1e-4
    )


def test_entailment_equals_the_plain_model():
    pairs = [(POLICY * count, "Sale items can be returned.") for count in (1, 2, 8, 15)]
    model = AutoModelForSequenceClassification.from_pretrained(measuring.NLI_MODEL)
    tokenizer = AutoTokenizer.from_pretrained(measuring.NLI_MODEL)
    for pair, found in zip(pairs, Entailment(measuring.NLI_MODEL, "cpu").infer(pairs), strict=True):
        expected = model(**tokenizer(*pair, return_tensors="pt")).logits[0].log_softmax(0)
        assert [*found.log_probabilities.values()] == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_heads_are_small():
    assert (
        0
        < sum(each.stat().st_size for each in Path(heads.__file__).parent.glob("*.safetensors"))
        < 10**6
    )


def test_a_price_of_another_item_and_another_duration_are_flagged(fast):
    menu = [{"name": "Tea", "price": 3}, {"name": "Coffee", "price": 5}]
    for context, text, right, wrong in [
        (json.dumps(menu), "Tea costs {}.", 3, 5),
        (POLICY, "Refunds are accepted for {}.", "a month", "two weeks"),
    ]:
        risks = [
            fast.score("Well?", context=context, response=text.format(v)).risk
            for v in (right, wrong)
        ]
        assert risks[0] < 0.5 < risks[1]
