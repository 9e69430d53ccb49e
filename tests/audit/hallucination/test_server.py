import pytest

from stanchion import ChatServer
from stanchion.audit.hallucination import Detector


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
