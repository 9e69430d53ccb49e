"""The page in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.metrics import roc_auc_score

from stanchion.audit.hallucination import Calibration, Detector, read_scores, write_report
from tests.audit.hallucination.test_logs import FAST, POLICY, QUESTION, WRONG, labelled_rows

MARKUP = '=</script><img src=x onerror="document.title=1">/*data*/<!-- 😀'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def opened(browser, write_rows, tmp_path):
    page, troubles = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda sent: sent.url.startswith("file:") or troubles.append(sent.url))

    def open_report(rows, copies=1):
        FAST.score_file(write_rows(rows), scores := tmp_path / "scores.jsonl")
        scores.write_bytes(scores.read_bytes() * copies)
        write_report(scores, tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page, list(read_scores(scores))

    yield open_report
    page.close()
    assert not troubles


@pytest.mark.slow
def test_text_stays_text_and_the_wrong_words_are_marked(opened):
    row = {"question": MARKUP, "context": f"{MARKUP}\n{POLICY}", "response": f"{MARKUP}\n{WRONG}"}
    page, _ = opened([row, {"question": "Why?"}])
    first, failed = page.locator("article").all()
    assert first.locator("h2").text_content() == MARKUP
    assert first.locator(".text").all_text_contents() == [MARKUP, WRONG]
    assert first.locator("mark").all_text_contents() == ["90"]
    expect(first.locator(".evidence").last).to_contain_text("accepted for 30 days")
    expect(failed).to_contain_text("not scored: there is no evidence")
    assert (page.title(), page.locator("img").count()) == ("Answers by risk", 0)
    expect(page.locator("#evaluation")).to_be_hidden()


@pytest.mark.slow
def test_ten_thousand_rows_are_ranked_searched_and_evaluated(opened):
    rows = labelled_rows()
    page, scored = opened([*rows[:-1], rows[-1] | {"correct": True}], copies=250)
    risks = [row["risk"] for row in scored]
    assert page.locator(".risk").first.text_content() == f"{max(risks):.2f}"
    auroc = roc_auc_score([not row["correct"] for row in scored], risks)
    expect(page.locator("#quality")).to_contain_text(f"AUROC is {auroc:.2f}")
    for level in (0.5, 0, 1):
        page.locator("#threshold").fill(str(level))
        flagged = sum(risk >= level for risk in risks)
        expect(page.locator("#summary")).to_contain_text(f"10,000 answers, {flagged:,} flagged")
    page.locator("#search").fill("FOR 33")
    expect(page.locator("#count")).to_have_text("Showing 40 of 250.")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.slow
def test_a_readers_labels_are_kept_and_calibrate_as_the_rows_would(opened, stanchion, tmp_path):
    rows = [row | {"question": f'={QUESTION}\n"Well", é'} for row in labelled_rows(24)]
    page, scored = opened([{k: v for k, v in row.items() if k != "correct"} for row in rows])
    for card in page.locator("article").all():
        is_right = "30" in card.locator(".text").text_content()
        card.locator(f"button[value={'right' if is_right else 'wrong'}]").dispatch_event("click")
    page.reload()
    with page.expect_download() as download:
        page.locator("#download").click()
    download.value.save_as(labels := tmp_path / "labels.csv")
    assert labels.read_text("utf-8").count("\"'=How") == 24
    fitted = tmp_path / "c.safetensors"
    assert stanchion("hallucination", "calibrate", labels, "--output", fitted)[0] == 0
    direct = Calibration.fit([s | r for s, r in zip(scored, rows, strict=True)])
    found = Detector(calibration=fitted).score(QUESTION, context=POLICY, response=WRONG)
    assert found.p_wrong == pytest.approx(direct.predict(found))


def test_the_command_refuses_other_tables_and_keeps_an_earlier_page(
    stanchion, write_rows, tmp_path
):
    source, page = write_rows(labelled_rows(2)), tmp_path / "report.html"
    assert "give its output" in stanchion("hallucination", "report", source, "--output", page)[2]
    FAST.score_file(source, scores := tmp_path / "scores.csv")
    assert stanchion("hallucination", "report", scores, "--output", page)[0] == 0
    assert "exists" in stanchion("hallucination", "report", scores, "--output", page)[2]
