"""The command in a process of its own: before a real model, and before a server that misbehaves."""

import json
import queue
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import openai
import psutil
import pytest
import requests

from stanchion.serve.scheduling import LengthPredictor
from tests.proxies import KEY, starter

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of plain completions


@pytest.fixture
def start():
    with starter("schedule gateway") as start:
        yield start


class Scripted(BaseHTTPRequestHandler):
    """The prompt says what to do: "hold" waits to be released, and "die" drops the connection."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.put((body | {"path": self.path}, self.headers))
        self.close_connection, is_stream = True, body.get("stream")
        if is_stream:
            self.begin(200, "text/event-stream")
            self.chunk(b'data: {"choices": [{"text": "one"}]}\n\n')
        if body["prompt"] == "hold":
            self.server.release.wait(60)
        if body["prompt"] == "die":
            return
        if body["prompt"] == "flood":
            self.chunk(b'data: {"choices": [{"text": "%s"}]}\n\n' % (b"x" * 8000) * 1000)
        if body["prompt"] == "half":
            self.chunk(b'data: {"choices": [{"index": 0, "finish_reason": "stop"}]}\n\n')
            self.chunk(b"")
            return
        reply = json.dumps({"choices": [{"text": "two", "finish_reason": "stop"}]}).encode()
        if not is_stream:
            self.begin(401 if body["prompt"] == "refuse" else 200, "application/json")
        self.chunk(b"data: %s\n\ndata: [DONE]\n\n" % reply if is_stream else reply)
        self.chunk(b"")

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


@pytest.fixture
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.release = queue.Queue(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # it writes to connections that tests have cut
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture
def pool(upstream):
    with ThreadPoolExecutor(8) as pool:
        yield pool
        upstream.release.set()


def test_a_real_model_answers_as_it_does_directly_and_lengths_are_learnt(
    real_server, start, tmp_path
):
    url, model = real_server
    gateway = start(url, "--slots", 1, "--history", history := tmp_path / "history.safetensors")
    assert gateway.greeting.startswith("Listening on http://127.0.0.1:")
    options = {"model": model, "temperature": 0, "max_tokens": 6}
    chat = options | {"messages": [{"role": "user", "content": "Describe a river."}]}
    direct = openai.OpenAI(base_url=url, api_key=KEY)
    expected = direct.chat.completions.create(**chat).choices[0].message.content
    assert gateway.client.chat.completions.create(**chat).choices[0].message.content == expected
    chunks = gateway.client.chat.completions.create(**chat, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == expected
    plain = options | {"prompt": "One, two, three,"}
    expected = direct.completions.create(**plain).choices[0].text
    assert gateway.client.completions.create(**plain).choices[0].text == expected
    chunks = gateway.client.completions.create(**plain, stream=True)
    assert "".join(c.choices[0].text for c in chunks if c.choices) == expected
    gateway.wait_for(running=0)
    assert gateway.metric("history") == gateway.metric("ttlt_seconds_count") == 4
    assert gateway.stop() == ""
    assert LengthPredictor.load(history).predict().tolist() == [6] * 4
    assert start(url, "--history", history).metric("history") == 4


def test_the_queue_is_released_by_index_and_is_bounded(upstream, start, pool):
    gateway = start(upstream.url, "--slots", 1, "--max-queue", 3, "--max-body-bytes", 50_000)
    prompts = ["hold", "long " * 4000, "short", "middling " * 200]
    for count, prompt in enumerate(prompts):
        pool.submit(gateway.ask, prompt)
        gateway.wait_for(running=1, waiting=count)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        gateway.ask("one too many")
    upstream.release.set()
    assert [upstream.seen.get(timeout=10)[0]["prompt"] for _ in prompts] == sorted(prompts, key=len)
    gateway.wait_for(running=0)
    with pytest.raises(openai.APIStatusError, match="413"):
        gateway.ask("x" * 50_000)
    for body in (b"{", b"[]", b"7", b"\xff", b"[" * 40_000):
        assert requests.post(f"{gateway.url}/completions", body, timeout=10).status_code == 400
    assert upstream.seen.empty()


@pytest.mark.parametrize(("engine", "first"), [("vllm", min), ("sglang", max)])
def test_the_short_request_gets_the_priority_that_the_engine_serves_first(
    upstream, start, engine, first
):
    gateway = start(upstream.url + "/v1/", "--priority", engine)
    for prompt in ("long " * 4000, "short"):
        gateway.ask(prompt, seed=3, extra_headers={"X-Vllm-Priority": "-9"})
    (long, _), (short, headers) = upstream.seen.get(), upstream.seen.get()
    assert first(long, short, key=lambda body: body["priority"]) is short
    assert (short["seed"], headers["Authorization"]) == (3, f"Bearer {KEY}")
    assert "X-Vllm-Priority" not in headers


def test_clients_that_leave_free_their_places_and_teach_nothing(upstream, start):
    gateway, connections = start(upstream.url, "--slots", 2), []
    for count, is_stream in enumerate([True, False, False]):
        connections.append(HTTPConnection(urlsplit(gateway.url).netloc))
        body = json.dumps({"prompt": "hold", "stream": is_stream})
        connections[-1].request("POST", "/v1/completions", body)
        gateway.wait_for(running=min(count + 1, 2), waiting=count // 2)
    connections.pop().close()
    gateway.wait_for(running=2, waiting=0)
    for connection in connections:
        connection.close()
    gateway.wait_for(running=0)
    assert gateway.metric("requests_total", outcome="disconnected") == 3
    assert (gateway.metric("history"), upstream.seen.qsize()) == (0, 2)
    assert gateway.stop() == ""


def test_it_outlives_an_upstream_that_refuses_dies_or_stalls(upstream, start):
    gateway = start(upstream.url, "--slots", 1, "--timeout", 1)
    with pytest.raises(openai.AuthenticationError):
        gateway.ask("refuse")
    for prompt, status, message in [("die", 502, "upstream failed"), ("hold", 504, "too long")]:
        with pytest.raises(openai.APIStatusError, match=f"{status}.*{message}"):
            gateway.ask(prompt)
        chunks = gateway.ask(prompt, stream=True)
        with pytest.raises(openai.APIError, match=message):
            list(chunks)
    assert gateway.metric("history") == 0
    assert [chunk.choices[0].text for chunk in gateway.ask("ok", stream=True)] == ["one", "two"]
    assert gateway.stop() == ""


def test_sigterm_finishes_the_accepted_requests_and_refuses_new_ones(upstream, start, pool):
    gateway = start(upstream.url, "--slots", 1)
    answers = [pool.submit(gateway.ask, "hold") for _ in range(2)]
    gateway.wait_for(running=1, waiting=1)
    gateway.process.terminate()
    gateway.wait_for(status="draining")
    with pytest.raises(openai.APIStatusError, match="503"):
        gateway.ask("late")
    upstream.release.set()
    assert [answer.result(20).choices[0].text for answer in answers] == ["two", "two"]
    assert gateway.process.wait(20) == 0


def test_a_second_signal_ends_the_drain_and_the_history_is_kept(upstream, start, pool, tmp_path):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    gateway = start(upstream.url, "--history", tmp_path / "history", "--drain-seconds", 600)
    signal.signal(signal.SIGHUP, inherited)
    list(gateway.ask("learn", stream=True))
    pool.submit(gateway.ask, "hold")
    gateway.wait_for(running=1)
    gateway.process.send_signal(signal.SIGHUP)
    gateway.wait_for(status="draining")
    gateway.process.terminate()
    assert gateway.process.wait(20) == 0
    assert len(LengthPredictor.load(tmp_path / "history")) == 1


@pytest.mark.parametrize("url", ["localhost:8000", f"http://me:{KEY}@127.0.0.1", "ftp://127.0.0.1"])
def test_a_bad_upstream_is_refused_without_being_repeated(stanchion, url):
    code, _, errors = stanchion("schedule", "gateway", "--upstream", url)
    assert code != 0
    assert "upstream must be such as" in errors
    assert KEY not in errors


def test_clients_that_stop_reading_hold_no_slot(upstream, start):
    gateway = start(upstream.url, "--slots", 2)
    stalled = [HTTPConnection(urlsplit(gateway.url).netloc) for _ in range(8)]
    for connection in stalled:
        connection.request(
            "POST", "/v1/completions", json.dumps({"prompt": "flood", "stream": True})
        )
    assert gateway.ask("ok " * 9999, timeout=30).choices[0].text == "two"
    gateway.wait_for(running=0, waiting=0)
    assert stalled[0].getresponse().read().endswith(b"data: [DONE]\n\n")
    for connection in stalled:
        connection.close()


def test_the_queue_is_bounded_in_bytes_and_holds_a_body_once(upstream, start, pool):
    gateway = start(upstream.url, "--slots", 1, "--max-queue-bytes", 25 * 10**6)
    pool.submit(gateway.ask, "hold")
    gateway.wait_for(running=1)
    sizes = []
    for count in range(1, 8):
        pool.submit(gateway.ask, "語 word " * 370_000)
        gateway.wait_for(waiting=count)
        sizes.append(psutil.Process(gateway.process.pid).memory_info().rss)
    assert sizes[-1] - sizes[1] < 5 * 6e6
    with pytest.raises(openai.RateLimitError):
        gateway.ask("x" * 3 * 10**6, timeout=10)


def test_a_stream_that_lacks_one_of_its_answers_gets_an_error(upstream, start):
    gateway = start(upstream.url)
    with pytest.raises(openai.APIError, match="before its reply's end"):
        list(gateway.ask("half", stream=True, n=2))
    assert gateway.metric("history") == 0
    assert len(list(gateway.ask("half", stream=True))) == 2


def test_each_model_has_its_history(upstream, start, tmp_path):
    for counts in ({"a": 2, "b": 1}, {"b": 2}):
        gateway = start(upstream.url, "--history", tmp_path / "history")
        for model, count in counts.items():
            for _ in range(count):
                list(gateway.client.completions.create(model=model, prompt="x", stream=True))
        gateway.wait_for(running=0)
        gateway.stop()
    assert [len(LengthPredictor.load(tmp_path / "history", model=m)) for m in "ab"] == [2, 3]


def test_requests_go_to_the_least_loaded_upstream_that_is_up(upstream, start, pool):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # which refuses connections, since it does not listen
        others = f"http://127.0.0.1:{unused.getsockname()[1]}", f"{upstream.url}/twin"
        gateway = start(
            others[0], "--upstream", others[1], "--upstream", upstream.url, "--slots", 2
        )
        answers = [pool.submit(gateway.ask, "hold") for _ in range(5)]
        gateway.wait_for(running=4, waiting=1, upstreams_up=2)
        assert (
            sum(upstream.seen.get(timeout=10)[0]["path"].startswith("/twin") for _ in range(4)) == 2
        )
        upstream.release.set()
        assert {answer.result(20).choices[0].text for answer in answers} == {"two"}


def test_sglangs_priorities_do_not_grow_with_time(upstream, start):
    gateway = start(upstream.url, "--priority", "sglang", "--guard-seconds", 0.001)
    for _ in range(20):
        gateway.ask("same")
    assert len({upstream.seen.get()[0]["priority"] for _ in range(20)}) == 1


@pytest.mark.parametrize("is_stream", [False, True])
def test_every_route_of_a_real_engine_works(llama_server, start, is_stream):
    gateway = start(llama_server)
    gateway.wait_for(slots=2)
    chat = {"messages": [{"role": "user", "content": "Describe a river."}], "max_tokens": 4}
    bodies = {
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "Describe a river.", "max_output_tokens": 4},
        "/completion": {"prompt": "One, two,", "n_predict": 4},
    }
    root, direct = (url.removesuffix("/v1") for url in (gateway.url, llama_server))
    for count, (route, body) in enumerate(bodies.items(), 1):
        reply = requests.post(root + route, json=body | {"stream": is_stream}, timeout=60)
        assert (reply.status_code, "upstream_failed" in reply.text) == (200, False)
        gateway.wait_for(running=0)
        assert gateway.metric("history") == count, route
    for method, route in [
        ("POST", "/tokenize"),
        ("POST", "/v1/embeddings"),
        ("OPTIONS", "/v1/messages"),
    ]:
        body = {"content": "a river", "input": "a river"} if method == "POST" else None
        ours, theirs = (
            requests.request(method, url + route, json=body, timeout=60) for url in (root, direct)
        )
        assert (ours.status_code, ours.content) == (theirs.status_code, theirs.content)


def test_queued_streams_follow_each_other_on_a_real_engine(llama_server, start):
    gateway, body = start(llama_server), {"prompt": "One,", "max_tokens": 1, "stream": True}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(
            lambda _: requests.post(f"{gateway.url}/completions", json=body, timeout=60), range(80)
        )
        assert {reply.status_code for reply in replies} == {200}
