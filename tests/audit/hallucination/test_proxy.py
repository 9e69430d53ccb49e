"""`stanchion guard` with OpenAI's client: before a scripted server, and before llama.cpp."""

import asyncio
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import openai
import pytest
import requests

from tests.audit.hallucination.test_guard import BARE, SHOWN
from tests.audit.hallucination.test_logs import CALL, FAST, POLICY, QUESTION, RIGHT, WRONG, chat
from tests.proxies import KEY, starter

USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}


class Scripted(BaseHTTPRequestHandler):
    """It says what `user` lists. The model "hold" waits after a word, and "die" hangs up there."""

    def do_GET(self):
        self.send(200, "text/plain", f"{self.command} {self.path}".encode())

    do_DELETE = do_GET

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((body, self.headers))
        said = json.loads(body.get("user") or json.dumps(["Paris.", "It is Paris."] * 3))
        messages = [each if isinstance(each, dict) else {"content": each} for each in said]
        frame = {"id": "chat-1", "created": 1, "model": body["model"]}
        if body["model"] in ("refuse", "babble"):
            return self.send(
                401 if body["model"] == "refuse" else 200, "text/plain", WRONG.encode()
            )
        if not body.get("stream"):
            choices = [
                {"index": k, "message": {"role": "assistant", **m}, "finish_reason": "stop"}
                for k, m in enumerate(messages[: body.get("n", 1)])
            ]
            reply = frame | {"choices": choices, "usage": USAGE, "echo": said}
            return self.send(200, "application/json", json.dumps(reply).encode())
        self.send(200, "text/event-stream", b": hello\n\n")

        def chunk(*choices, **fields):
            data = frame | {"object": "chat.completion.chunk", "choices": choices, **fields}
            self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())

        for k, text in enumerate(said):
            chunk({"index": k, "delta": {"role": "assistant", "content": text[:8]}})
            if body["model"] == "die" or (body["model"] == "hold" and not self.server.go.wait(60)):
                return None
            chunk({"index": k, "delta": {"content": text[8:]}, "finish_reason": "stop"})
        if body.get("stream_options"):
            chunk(usage=USAGE)
        return self.wfile.write(b"data: [DONE]\n\n")

    def send(self, status, kind, data):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture(scope="module")
def upstream():
    with Upstream(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.go = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.go.set()
        server.shutdown()


@pytest.fixture(scope="module")
def start():
    with starter("guard --fast") as start:
        yield start


@pytest.fixture(scope="module")
def annotating(start, upstream):
    return start(upstream.url)


@pytest.fixture(scope="module")
def blocking(start, upstream):
    return start(upstream.url, "--on-flag", "block", "--samples", 0)


def asking(*said, messages=SHOWN, model="m", **options):
    return {
        "model": model,
        "messages": messages,
        "user": json.dumps(said),
        "n": len(said),
        **options,
    }


def create(proxy, *said, **options):
    return proxy.client.chat.completions.create(**asking(*said, **options))


def text_of(chunks, index=0):
    choices = (choice for chunk in chunks for choice in chunk.choices)
    return "".join(each.delta.content or "" for each in choices if each.index == index)


def risk_of(answer):
    return FAST.score(QUESTION, context=POLICY, response=answer).risk


@pytest.mark.parametrize("answer", [RIGHT, WRONG])
def test_a_reply_gains_its_verdict_and_is_otherwise_the_same(annotating, upstream, answer):
    reply = create(annotating, answer).to_dict()
    verdict = reply.pop("stanchion")
    assert (verdict["risk"], verdict["flagged"]) == (risk_of(answer), answer == WRONG)
    assert upstream.seen[-1][1]["Authorization"] == f"Bearer {KEY}"
    assert reply == requests.post(f"{upstream.url}/chat/completions", json=asking(answer)).json()


def test_a_stream_is_passed_on_at_once_and_ends_with_the_verdict(annotating, upstream):
    upstream.go.clear()
    stream = create(annotating, WRONG, model="hold", stream=True)
    first = next(stream)  # while the upstream waits
    upstream.go.set()
    chunks = [first, *stream]
    assert (text_of(chunks), chunks[-1].stanchion["risk"]) == (WRONG, risk_of(WRONG))
    assert all(chunk.choices and chunk.id == "chat-1" for chunk in chunks)
    counted = asking(RIGHT, stream_options={"include_usage": True})
    with annotating.client.chat.completions.stream(**counted) as stream:
        final = stream.get_final_completion()
    assert (final.usage.total_tokens, final.choices[0].finish_reason) == (3, "stop")


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/chat/completions/"])
def test_blocking_lets_no_word_of_a_flagged_choice_out(blocking, is_stream, route):
    wrong = "Zebras are refunded for 90 days."
    url = blocking.url.removesuffix("/v1") + route
    assert "ebra" not in requests.post(url, json=asking(wrong, RIGHT, stream=is_stream)).text
    reply = create(blocking, wrong, RIGHT, stream=is_stream)
    if is_stream:
        texts, reply = [text_of(chunks := list(reply)), text_of(chunks, 1)], chunks[-1]
    else:
        texts = [choice.message.content for choice in reply.choices]
    assert ("withheld" in texts[0], texts[1]) == (True, RIGHT)
    assert reply.choices[0].finish_reason == "content_filter"
    assert [each["flagged"] for each in reply.stanchion["choices"]] == [True, False]


def test_blocking_passes_calls_and_nothing_unjudged(blocking):
    called = create(blocking, {"content": None, "tool_calls": [CALL]}, messages=BARE)
    assert called.choices[0].message.tool_calls[0].function.name == "policy"
    unjudged = create(blocking, "Paris.", messages=BARE)
    assert (unjudged.stanchion["blocked"], "no evidence" in unjudged.stanchion["error"]) == (1, 1)
    for model in ("die", "babble"):
        with pytest.raises(openai.InternalServerError) as caught:
            create(blocking, WRONG, model=model, stream=True)
        assert "Refunds" not in caught.value.response.text


def test_without_a_context_it_draws_with_the_clients_model_key_and_limit(annotating, upstream):
    upstream.seen.clear()
    verdicts = [
        create(annotating, a, messages=BARE, max_tokens=99).stanchion for a in ("Paris.", "Rome.")
    ]
    assert [each["flagged"] for each in verdicts] == [False, True]
    drawn = [(b["model"], b["messages"], b["n"], b["max_tokens"]) for b, _ in upstream.seen[1::2]]
    assert drawn == [("m", BARE, 5, 99)] * 2
    assert {headers["Authorization"] for _, headers in upstream.seen} == {f"Bearer {KEY}"}
    given = {"stanchion": {"context": "The capital of France is Paris."}}
    assert create(annotating, "Rome.", messages=BARE, extra_body=given).stanchion["risk"] > 0.5
    assert (len(upstream.seen), "stanchion" in upstream.seen[-1][0]) == (5, False)


def test_other_routes_and_the_upstreams_faults_are_passed_on(annotating):
    assert annotating.get("/v1/files/a%2Fb?x=%20").text == "GET /v1/files/a%2Fb?x=%20"
    assert requests.delete(f"{annotating.url}/files/1").text == "DELETE /v1/files/1"
    with pytest.raises(openai.AuthenticationError):
        create(annotating, RIGHT, model="refuse")
    with pytest.raises(openai.APIError, match="before its reply's end"):
        list(create(annotating, RIGHT, model="die", stream=True))


def test_it_checks_counts_is_bounded_and_logs_nothing(start, upstream):
    proxy = start(upstream.url, "--max-queue", 1, "--max-body-bytes", 2000)
    given = {"messages": chat("user", QUESTION), "response": WRONG, "context": POLICY}
    assert requests.post(f"{proxy.url}/check", json=given).json()["risk"] == risk_of(WRONG)
    assert proxy.metric("verdicts_total", verdict="flagged") == 1
    for body, status in [("{", 400), ("[]", 400), ('{"response": "a"}', 400), ("a" * 2001, 413)]:
        assert requests.post(f"{proxy.url}/check", data=body).status_code == status
    address = urlsplit(proxy.url)
    assert address.hostname == "127.0.0.1"
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"POST / HTTP/1.1\r\nAuthorization: {KEY}\x01\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)
    upstream.go.clear()
    stream = create(proxy, WRONG, model="hold", stream=True)
    with pytest.raises(openai.RateLimitError):
        create(proxy, RIGHT)
    stream.close()
    proxy.wait_for(open=0)
    upstream.go.set()
    assert not any(word in proxy.stop() for word in (KEY, "Refunds"))


def test_two_hundred_streams_at_once_lose_nothing(annotating, upstream):
    answers = [f"Refunds are accepted for {k} days." for k in range(200)]

    async def all_streams():
        async with openai.AsyncOpenAI(
            base_url=annotating.url, api_key=KEY, max_retries=0
        ) as client:
            opened = (asking(each, model="hold", stream=True) for each in answers)
            streams = await asyncio.gather(*(client.chat.completions.create(**o) for o in opened))
            upstream.go.set()
            return [[chunk async for chunk in stream] for stream in streams]

    upstream.go.clear()
    found = [(text_of(each), each[-1].stanchion["risk"]) for each in asyncio.run(all_streams())]
    assert found == [(answer, risk_of(answer)) for answer in answers]


def test_litellm_passes_and_blocks_by_its_own_handler(annotating, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm
    from litellm.llms.openai.chat.guardrail_translation.handler import OpenAIChatCompletionsHandler
    from litellm.proxy.guardrails.guardrail_hooks.generic_guardrail_api import GenericGuardrailAPI

    async def call(answer, *, has_pre_call=True):
        base, handler = annotating.url.removesuffix("/v1"), OpenAIChatCompletionsHandler()
        guardrail = GenericGuardrailAPI(api_base=base, guardrail_name="stanchion")
        log, data = litellm.utils.function_setup(
            "acompletion", litellm.utils.Rules(), None, model="m", messages=SHOWN,
            litellm_call_id=f"{answer} {has_pre_call}",
        )  # fmt: skip
        if has_pre_call:
            await handler.process_input_messages(data, guardrail, log)
        reply = litellm.ModelResponse(choices=[{"message": {"content": answer}}])
        reply = await handler.process_output_response(reply, guardrail, log, request_data=data)
        return reply.choices[0].message.content

    async def calls():
        assert await call(RIGHT) == RIGHT
        with pytest.raises(litellm.exceptions.GuardrailRaisedException, match="Its risk is"):
            await call(WRONG)
        with pytest.raises(litellm.exceptions.GuardrailRaisedException, match="pre_call"):
            await call(RIGHT, has_pre_call=False)

    asyncio.run(calls())


def test_llama_cpp_answers_as_it_does_directly_and_is_judged(start, llama_server):
    proxy, direct = start(llama_server), openai.OpenAI(base_url=llama_server, api_key=KEY)
    for messages, source in [(SHOWN, "context"), (BARE, "samples")]:
        options = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 16}
        text = direct.chat.completions.create(**options).choices[0].message.content
        whole = proxy.client.chat.completions.create(**options)
        chunks = list(proxy.client.chat.completions.create(**options, stream=True))
        assert whole.choices[0].message.content == text_of(chunks) == text
        for verdict in (whole.stanchion, chunks[-1].stanchion):
            assert verdict["sentences"][0]["evidence"]["source"] == source, verdict
    assert proxy.client.models.list().data[0].id == direct.models.list().data[0].id
