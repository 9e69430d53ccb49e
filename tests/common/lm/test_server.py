"""Faults that a real server will not produce on demand. The detector's tests use a real one."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stanchion import ChatServer
from stanchion.common.lm.cache import Replies
from stanchion.common.lm.grades import why_ungraded
from stanchion.common.lm.judging import Judge
from stanchion.common.lm.server import Draw


@pytest.fixture
def serve():
    servers = []

    def start(answer, **options):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                requests.append(body)
                status, reply = answer(body | {"key": self.headers["Authorization"]})
                if isinstance(reply, list):
                    reply = json.dumps({"choices": [{"message": {"content": t}} for t in reply]})
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply.encode())

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return ChatServer(f"http://127.0.0.1:{server.server_port}/v1/", "m", **options), requests

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def draw(text="Why?", count=4):
    return Draw([{"role": "user", "content": text}], count, 1.0, 1.0, 9, 0)


def by_seed(body, most=99):
    return 200, [f"{body['seed']} {k}" for k in range(min(most, body.get("n", 1)))]


@pytest.mark.parametrize(
    ("answer", "requests_made"),
    [
        (by_seed, [1, 1]),
        (lambda body: by_seed(body, most=1), [4, 4]),
        (lambda body: (400, "n must be 1") if "n" in body else by_seed(body), [5, 4]),
        (lambda body: (500, "only one choice") if "n" in body else by_seed(body), [5, 4]),
    ],
    ids=["honours n", "ignores n", "rejects n", "fails on n"],
)
def test_every_draw_gets_its_count_of_distinct_replies(serve, answer, requests_made):
    server, requests = serve(answer, retries=0)
    for count in requests_made:
        requests.clear()
        (replies,) = server._draw([draw()])
        assert (len(set(replies)), len(requests)) == (4, count)


def test_requests_overlap_up_to_the_concurrency(serve):
    barrier, seats = threading.Barrier(3, timeout=20), threading.Semaphore(3)

    def answer(body):
        if not seats.acquire(blocking=False):
            return 403, "too many at once"
        barrier.wait()
        seats.release()
        return by_seed(body)

    server, _ = serve(answer, concurrency=3, retries=0)
    assert [len(replies) for replies in server._draw([draw(str(k)) for k in range(6)])] == [4] * 6


def test_passing_faults_are_retried_and_lasting_ones_raise(serve):
    statuses = [429, 503]
    server, requests = serve(lambda b: (statuses.pop(), "busy") if statuses else by_seed(b))
    assert (len(server._draw([draw()])[0]), len(requests)) == (4, 3)
    server, requests = serve(lambda _: (500, "broken"), retries=1)
    with pytest.raises(ConnectionError, match="answered 500: broken"):
        server._draw([draw(str(k), count=1) for k in range(50)])
    assert 2 * 4 <= len(requests) <= 2 * 16  # each that fails may ask a plain question too


def test_a_rejected_conversation_fails_alone(serve):
    server, _ = serve(lambda b: (400, "too long") if "long" in str(b["messages"]) else by_seed(b))
    rejected, answered = server._draw([draw("long"), draw()])
    assert "answered 400: too long" in str(rejected)
    assert len(answered) == 4
    assert server._honours_n


def test_a_server_that_never_samples_is_refused_and_a_confident_one_is_not(serve):
    server, _ = serve(lambda _: (200, ["Paris"]))
    with pytest.raises(ConnectionError, match="gives one reply whatever the temperature"):
        server._draw([draw()])
    server, _ = serve(lambda b: (200, ["Paris"]) if "Why" in str(b["messages"]) else by_seed(b))
    assert [reply.text for reply in server._draw([draw()])[0]] == ["Paris"] * 4


def test_fields_follow_the_server_and_the_user(serve):
    refusal = (400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    server, requests = serve(
        lambda body: refusal if "max_tokens" in body else by_seed(body),
        extra_body={"top_p": None, "top_k": 7},
    )
    server._draw([draw()])
    assert (requests[-1]["max_completion_tokens"], requests[-1]["top_k"]) == (9, 7)
    assert "top_p" not in requests[-1]


def test_the_key_is_sent_and_never_shown(serve, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sesame\n")
    server, _ = serve(lambda body: (401, f"bad {body['key']}"), api_key_variable="TEST_KEY")
    with pytest.raises(ConnectionError, match=r"401: bad Bearer \[key\]$"):
        server._draw([draw()])
    assert "sesame" not in str(vars(server))


def test_no_server_or_another_kind_of_server(serve):
    with pytest.raises(ConnectionError, match="did not answer with a chat completion"):
        serve(lambda _: (200, "<html>"))[0]._draw([draw()])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = ChatServer(f"http://127.0.0.1:{deaf.getsockname()[1]}", "m", retries=0)
        with pytest.raises(ConnectionError, match="no reply from"):
            server._draw([draw()])
    with pytest.raises(ValueError, match="url must start with http"):
        ChatServer("localhost:8000", "m")


@pytest.mark.parametrize("fault", [(500, "broken"), (200, [])])
def test_a_fault_on_one_conversation_fails_only_that(serve, fault):
    server, _ = serve(lambda b: fault if "bad" in str(b["messages"]) else by_seed(b), retries=0)
    failed, answered = server._draw([draw("bad"), draw()])
    assert isinstance(failed, ValueError)
    assert len(answered) == 4
    assert isinstance(server._draw([draw("bad")])[0], ValueError)  # also when it is alone


def test_empty_replies_are_not_blamed_on_sampling(serve):
    server, _ = serve(lambda _: (200, [None]))
    assert [reply.text for reply in server._draw([draw()])[0]] == [""] * 4


def test_a_judge_outlives_one_questions_fault_but_not_a_server_that_never_works(serve):
    def answer(body):
        return (500, "secret") if body["messages"][0]["content"] == "bad" else (200, ["4"])

    judge = Judge(serve(answer, retries=0)[0], Replies(None), max_tokens=5)
    assert judge.ask(["good"])[0].text == "4"
    assert why_ungraded(judge.ask(["bad"])[0]) == "the server answered 500"
    judge = Judge(serve(lambda _: (400, "no such option"))[0], Replies(None), max_tokens=5)
    with pytest.raises(ConnectionError, match="no such option"):
        judge.ask(list("abcd"))
