"""Faults that a real server will not produce on demand. The detector's tests use a real one."""

import asyncio
import multiprocessing
import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stanchion import ChatServer, Reply, Request, Sampling
from stanchion.common.lm.cache import Replies
from stanchion.common.lm.grades import why_ungraded
from stanchion.common.lm.judging import Judge
from tests.servers import by_seed, choice


def draw(text="Why?", count=4, **options):
    sampling = Sampling(**{"samples": count, "temperature": 1, "max_tokens": 9} | options)
    return Request([{"role": "user", "content": text}], sampling)


@pytest.mark.parametrize(
    ("answer", "requests_made"),
    [
        (by_seed, [1, 1]),
        (lambda body: by_seed(body, most=1), [4, 4]),
        (lambda body: (400, "n must be 1") if "n" in body else by_seed(body), [6, 4]),
        (lambda body: (500, "only one choice") if "n" in body else by_seed(body), [6, 4]),
    ],
    ids=["honours n", "ignores n", "rejects n", "fails on n"],
)
def test_every_draw_gets_its_count_of_distinct_replies(mock_server, answer, requests_made):
    server, requests = mock_server(answer, retries=0)
    for count in requests_made:
        requests.clear()
        (replies,) = server.draw([draw()])
        assert (len(set(replies)), len(requests)) == (4, count)


def test_requests_overlap_up_to_the_concurrency(mock_server):
    barrier, seats = threading.Barrier(3, timeout=20), threading.Semaphore(3)

    def answer(body):
        if not seats.acquire(blocking=False):
            return 403, "too many at once"
        barrier.wait()
        seats.release()
        return by_seed(body)

    server, _ = mock_server(answer, concurrency=3, retries=0)
    assert [len(replies) for replies in server.draw([draw(str(k)) for k in range(6)])] == [4] * 6


def test_passing_faults_are_retried_and_lasting_ones_raise(mock_server):
    statuses = [429, 503]
    server, requests = mock_server(lambda b: (statuses.pop(), "busy") if statuses else by_seed(b))
    assert (len(server.draw([draw()])[0]), len(requests)) == (4, 3)
    server, requests = mock_server(lambda _: (500, "broken"), retries=1)
    with pytest.raises(ConnectionError, match="answered 500: broken"):
        server.draw([draw(str(k), count=1) for k in range(50)])
    assert 2 * 4 <= len(requests) <= 2 * 16  # each that fails may ask a plain question too


@pytest.mark.parametrize("status", [400, 403, 413, 422])
def test_a_rejected_conversation_fails_alone(mock_server, status):
    server, requests = mock_server(
        lambda b: (status, "too long") if "long" in str(b["messages"]) else by_seed(b)
    )
    assert isinstance(server.draw([draw("long")])[0], ValueError)  # even as the first
    rejected, answered = server.draw([draw("long"), draw()])
    assert f"answered {status}: too long" in str(rejected)
    assert len(answered) == 4
    server.draw([draw()])
    assert requests[-1]["n"] == 4


def test_a_server_that_never_samples_is_refused_and_a_confident_one_is_not(mock_server):
    server, _ = mock_server(lambda _: (200, ["Paris"]))
    with pytest.raises(ConnectionError, match="gives one reply whatever the temperature"):
        server.draw([draw()])
    server, _ = mock_server(
        lambda b: (200, ["Paris"]) if "Why" in str(b["messages"]) else by_seed(b)
    )
    assert [reply.text for reply in server.draw([draw()])[0]] == ["Paris"] * 4


def test_fields_follow_the_server_and_the_user(mock_server):
    refusal = (400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    server, requests = mock_server(
        lambda body: refusal if "max_tokens" in body else by_seed(body),
        extra_body={"top_p": None, "top_k": 7},
    )
    server.draw([draw()])
    assert (requests[-1]["max_completion_tokens"], requests[-1]["top_k"]) == (9, 7)
    assert "top_p" not in requests[-1]


def test_the_key_is_sent_and_never_shown(mock_server, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sesame\n")
    server, _ = mock_server(
        lambda body: (401, f"bad {body['headers']['Authorization']}"), api_key_variable="TEST_KEY"
    )
    with pytest.raises(ConnectionError, match=r"401: bad Bearer \[key\]$"):
        server.draw([draw()])
    assert "sesame" not in str(vars(server))


def test_no_server_or_another_kind_of_server(mock_server):
    with pytest.raises(ConnectionError, match="did not answer with a chat completion"):
        mock_server(lambda _: (200, "<html>"))[0].draw([draw()])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = ChatServer(f"http://127.0.0.1:{deaf.getsockname()[1]}", "m", retries=0)
        with pytest.raises(ConnectionError, match="no reply from"):
            server.draw([draw()])
    with pytest.raises(ValueError, match="url must start with http"):
        ChatServer("localhost:8000", "m")


@pytest.mark.parametrize("fault", [(500, "broken"), (200, [])])
def test_a_fault_on_one_conversation_fails_only_that(mock_server, fault):
    server, _ = mock_server(
        lambda b: fault if "bad" in str(b["messages"]) else by_seed(b), retries=0
    )
    failed, answered = server.draw([draw("bad"), draw()])
    assert isinstance(failed, ValueError)
    assert len(answered) == 4
    assert isinstance(server.draw([draw("bad")])[0], ValueError)  # also when it is alone


def test_empty_replies_are_not_blamed_on_sampling(mock_server):
    server, _ = mock_server(lambda _: (200, [None]))
    assert [reply.text for reply in server.draw([draw()])[0]] == [""] * 4


def test_a_judge_outlives_one_questions_fault_but_not_a_server_that_never_works(mock_server):
    def answer(body):
        return (500, "secret") if body["messages"][0]["content"] == "bad" else (200, ["4"])

    judge = Judge(mock_server(answer, retries=0)[0], Replies(None), max_tokens=5)
    assert judge.ask(["good"])[0].text == "4"
    assert why_ungraded(judge.ask(["bad"])[0]) == "the server answered 500"
    judge = Judge(mock_server(lambda _: (400, "no such option"))[0], Replies(None), max_tokens=5)
    with pytest.raises(ConnectionError, match="no such option"):
        judge.ask(list("abcd"))


def only(*fields, **values):
    """A strict server, which says nothing useful of what it rejects."""

    def answer(body):
        known = {"model", "messages", "n", "headers", "port", *fields, *values}
        is_valid = body.keys() <= known and all(body.get(k, v) == v for k, v in values.items())
        return by_seed({"seed": time.time_ns()} | body) if is_valid else (400, "no")

    return answer


@pytest.mark.parametrize(
    ("answer", "sent"),
    [
        (by_seed, {"top_k": 0, "min_p": 0, "top_p": 1, "repetition_penalty": 1}),
        (only("max_tokens", "temperature", "top_p", "min_p", top_k=-1), {"top_k": -1, "min_p": 0}),
        (only("max_tokens", "temperature", "top_p", "seed"), {"temperature": 1, "top_k": None}),
        (only("max_completion_tokens", temperature=1), {"max_completion_tokens": 9, "top_p": None}),
    ],
    ids=["takes all", "like SGLang", "like OpenAI", "like its reasoning models"],
)
def test_a_servers_own_sampling_is_switched_off_as_far_as_it_allows(mock_server, answer, sent):
    server, requests = mock_server(answer)
    assert [len(replies) for replies in server.draw([draw(str(k)) for k in range(9)])] == [4] * 9
    assert len(requests) <= 9 + 4 + 13
    requests.clear()
    server.draw([draw()])
    (body,) = requests
    assert {name: body.get(name) for name in sent} == sent


def test_a_temperature_that_cannot_be_had_is_named_and_one_out_of_range_fails(mock_server):
    server, _ = mock_server(only("max_tokens", temperature=1))
    with pytest.warns(UserWarning, match="takes no temperature"):
        assert len(server.draw([draw(count=1, temperature=0)])[0]) == 1
    server, _ = mock_server(lambda b: (400, "at most 2") if b["temperature"] > 2 else by_seed(b))
    assert "at most 2" in str(server.draw([draw(temperature=5)])[0])


def test_n_is_tried_again_after_a_short_reply_or_a_rejection(mock_server):
    server, requests = mock_server(lambda body: by_seed(body, 3 if len(requests) == 1 else 99))
    assert [len(server.draw([draw()])[0]) for _ in range(2)] == [4, 4]
    assert [body.get("n") for body in requests] == [4, None, 4]
    server, requests = mock_server(lambda b: (400, "busy") if len(requests) == 1 else by_seed(b))
    for _ in range(52):
        server.draw([draw(count=2)])
    assert requests[-1]["n"] == 2


@pytest.mark.parametrize(
    ("message", "reason", "expected"),
    [
        ({"content": " A "}, "stop", Reply("A")),
        ({"content": "A"}, "length", Reply("A", truncated=True)),
        ({"content": None, "tool_calls": [{}]}, "tool_calls", Reply("")),
        ({"content": "A", "reasoning_content": "B"}, "stop", Reply("A")),
        ({"content": "<think>B</think>\nA"}, "stop", Reply("A")),
        ({"content": [{"type": "thinking"}, {"type": "text", "text": "A"}]}, "stop", Reply("A")),
        ({"content": None, "refusal": "No."}, "stop", Reply("No.", declined=True)),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "stop", Reply("No.", declined=True)),
        ({"content": "", "reasoning_content": "B"}, "length", "raise max_tokens"),
        ({"content": "<think>B"}, "length", "raise max_tokens"),
        ({"content": "A"}, "content_filter", "content_filter"),
        ({"content": "A"}, "abort", "abort"),
    ],
)
def test_replies_as_servers_write_them(mock_server, message, reason, expected):
    server, requests = mock_server(lambda _: (200, choice(message, reason)))
    (found,) = server.draw([draw(count=1)])
    assert expected in str(found) if isinstance(expected, str) else found == [expected]
    judge = Judge(server, Replies(None), max_tokens=9)
    judge.ask(["Why?"]), judge.ask(["Why?"])
    is_kept = isinstance(expected, Reply) and expected.text == "A"
    assert len(requests) == 3 - is_kept


@pytest.mark.parametrize(
    ("limit", "kept", "tokens_per_word"), [(4096, 2050, 1), (4096, 4096, 3), (3000, 1502, 2)]
)
def test_a_prompt_that_the_server_cut_fails_and_no_other_does(
    mock_server, limit, kept, tokens_per_word
):
    def answer(body):
        tokens = tokens_per_word * len(body["messages"][0]["content"].split())
        return 200, choice({"content": "4"}) | {
            "usage": {"prompt_tokens": kept if tokens > limit else tokens}
        }

    sizes = [n // tokens_per_word for n in (10, 256, kept - 60, 2500, limit + 9, 9 * limit)]
    found = mock_server(answer)[0].draw([draw("word " * size, count=1) for size in sizes])
    assert ["cut the prompt" in str(each) for each in found] == [False] * 4 + [True] * 2


@pytest.mark.parametrize("header", [{"Retry-After": "0.3"}, {"retry-after-ms": "300"}])
def test_a_wait_that_is_asked_for_is_kept(mock_server, header):
    times = []

    def answer(body):
        times.append(time.monotonic())
        return by_seed(body) if times[1:] else (429, "busy", header)

    assert len(mock_server(answer)[0].draw([draw()])[0]) == 4
    assert times[1] - times[0] >= 0.3


def test_one_timeout_covers_all_tries_and_a_deadline_the_whole_call(mock_server):
    server, requests = mock_server(lambda _: (429, "busy", {"Retry-After": "3600"}))
    with pytest.raises(ConnectionError, match="answered 429"):
        server.draw([draw()])
    assert len(requests) == 1
    done = threading.Event()
    server, requests = mock_server(lambda body: done.wait(20) and by_seed(body), timeout=0.5)
    with pytest.raises(ConnectionError, match=r"in 0\.5 s"):
        server.draw([draw()])
    with pytest.raises(TimeoutError):
        server.draw([draw()] * 99, deadline=0.1)
    done.set()
    assert len(requests) <= 1 + 4


def test_threads_and_event_loops_share_the_limit_and_the_connections(mock_server):
    seats = threading.Semaphore(2)

    def answer(body):
        if not seats.acquire(blocking=False):
            return 401, "too many at once"
        time.sleep(0.01)
        seats.release()
        return by_seed(body)

    server, requests = mock_server(answer, concurrency=2)
    calls = [server.draw, lambda batch: asyncio.run(server.adraw(batch))] * 4
    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(lambda call: call([draw("a"), draw("b")]), calls)
    assert others == [first] * 7
    assert len({body["port"] for body in requests}) == 2


def test_a_used_server_can_be_pickled_and_forked(mock_server):
    server, requests = mock_server(by_seed)
    assert server.draw([draw()]) == pickle.loads(pickle.dumps(server)).draw([draw()])
    child = multiprocessing.get_context("fork").Process(
        target=server.draw, args=[[draw()]], daemon=True
    )
    child.start(), child.join(30)
    assert (child.exitcode, len(requests)) == (0, 3)


def test_the_key_is_also_sent_as_azure_reads_it_and_follows_no_redirect(mock_server, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sesame")
    other, followed = mock_server(by_seed)
    moved = 307, "", {"Location": other.identity[0]}
    server, asked = mock_server(lambda _: moved, api_key_variable="TEST_KEY")
    assert len(server.draw([draw()])[0]) == 4
    assert asked[0]["headers"]["api-key"] == "sesame"
    assert "sesame" not in str(followed)


def test_a_judge_stops_when_its_first_rows_all_fail_for_one_cause(mock_server):
    server, requests = mock_server(lambda _: (200, choice({"content": "<think>Hm"}, "length")))
    judge = Judge(server, Replies(None), max_tokens=9)
    judge.ask([str(k) for k in range(50)])  # one row's checklist
    with pytest.raises(ConnectionError, match=r"first 10 rows all failed: .*raise max_tokens"):
        [judge.ask([f"row {k}"]) for k in range(100)]
    assert len(requests) == 50 + 9
