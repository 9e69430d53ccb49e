import pytest

from stanchion import ChatServer
from stanchion.audit.hallucination import Detector
from tests.servers import by_seed


def test_answers_from_a_real_server(real_server, gpt2):
    # This server ignores `n`, and samples only when told in a field of its own.
    detector = Detector(gpt2[0], server=ChatServer(*real_server), samples=4, max_tokens=6)
    rows = [
        {"question": "What is the capital of France?"},
        {"question": "Who wrote the novel Oblomov?", "response": "Goncharov"},
        {"question": "Why?", "samples": ["a", "b"]},
    ]
    known, guess, given = detector.score_rows(rows)
    assert known["response"].startswith("Paris")
    assert guess["response"] == "Goncharov"
    assert len(guess["samples"]) == 4
    assert guess["distinct_answers"] > 2
    assert given["samples"] == ["a", "b"]
    reread = Detector(gpt2[0]).score(guess["question"], samples=guess["samples"])
    assert guess["avg_wd"] == pytest.approx(reread.avg_wd, rel=1e-4)
    assert detector.score("Describe the water cycle at length.").truncated_samples > 0


def test_a_wrong_route_stops_the_run(real_server, gpt2):
    url, name = real_server
    detector = Detector(gpt2[0], server=ChatServer(f"{url}/nowhere", name))
    with pytest.raises(ConnectionError, match="answered 404"):
        list(detector.score_rows([{"question": "Why?"}]))


@pytest.fixture
def detect_on(mock_server, small_model, small_tokenizer):
    def build(answer, **options):
        server, requests = mock_server(answer)
        reader = {"model": small_model(), "tokenizer": small_tokenizer, "instruction": ""}
        return Detector(**reader, server=server, **options), requests

    return build


def test_the_readers_context_does_not_limit_a_servers_tokens(detect_on):
    detector, requests = detect_on(by_seed, max_tokens=16000)
    assert detector.score("Why?").avg_wd > 0
    assert requests[0]["max_tokens"] == 16000
    unread = detector.score("Why? " * 99)
    assert (unread.avg_wd, len(unread.samples)) == (None, 10)


def test_rows_that_all_fail_stop_a_run_and_a_second_run_goes_past_them(
    detect_on, write_rows, tmp_path
):
    detector, requests = detect_on(
        lambda body: (
            (403, f"no {body['seed']}a") if "bad" in str(body["messages"]) else by_seed(body)
        )
    )
    rows = [{"question": f"{'bad' if k < 70 else 'good'} {k}?", "response": "a"} for k in range(72)]
    with pytest.raises(ConnectionError, match=r"first 10 rows all failed: .* answered 403"):
        list(detector.score_rows(rows))
    assert len({str(body["messages"]) for body in requests}) <= 16 + 1
    assert len(list(detector.score_rows(rows[::-1]))) == 72
    files = write_rows(rows), tmp_path / "scores.jsonl"
    with pytest.raises(ConnectionError, match="all failed"):
        detector.score_file(*files)
    assert detector.score_file(*files).failed == 70
