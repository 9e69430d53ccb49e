import pytest

from stanchion import ChatServer, Request, Sampling
from stanchion.audit.hallucination import Detector
from stanchion.common.lm.local import LocalModel

GUESSES = ["Who wrote Oblomov? Only the name.", "Name a fish.", "Give me one word."]


def asking(*texts, **sampling):
    return [Request([{"role": "user", "content": t}], Sampling(**sampling)) for t in texts]


def test_llama_cpp_writes_what_the_local_model_writes(llama_server, smollm):
    requests = asking(
        "What is the capital of France?", "Count from one to fifty, in words.", max_tokens=12
    )
    served = ChatServer(llama_server, "smol").draw(requests)
    assert served == LocalModel(*smollm).draw(requests)
    assert [reply.truncated for (reply,) in served] == [False, True]


def test_llama_cpp_samples_as_widely_as_the_model_does(llama_server, smollm):
    def distinct(responder):
        found = responder.draw(asking(*GUESSES, samples=40, temperature=1, max_tokens=2))
        return sum(len(set(replies)) for replies in found)

    ours, local = distinct(ChatServer(llama_server, "smol")), distinct(LocalModel(*smollm))
    its_own = distinct(ChatServer(llama_server, "smol", extra_body={"top_k": None, "min_p": None}))
    assert ours == pytest.approx(local, rel=0.2)
    assert its_own < 0.85 * ours


def test_on_llama_cpp_too_long_a_first_row_fails_alone(llama_server, smollm):
    detector = Detector(smollm[0], server=ChatServer(llama_server, "smol"), samples=4, max_tokens=6)
    rows = [{"question": "Why? " * 600}, {"question": "What is the capital of France?"}]
    failed, known = detector.score_rows(rows)
    assert "answered 400" in failed["detect_error"]
    assert known["response"].startswith("Paris")
    assert len(known["samples"]) == 4  # which is more than it has slots
