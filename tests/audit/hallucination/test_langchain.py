import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from stanchion.audit.hallucination import Guard
from stanchion.audit.hallucination.langchain import GuardMiddleware
from tests.audit.hallucination.test_logs import FAST, POLICY, QUESTION, RIGHT, RULES, WRONG, chat

ASKED = {"messages": chat("user", QUESTION)}


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def policy():
    """Looks up the rules for refunds."""
    return POLICY


def agent(*replies, system=RULES, on_flag="annotate"):
    middleware = [GuardMiddleware(Guard(fast=True), on_flag=on_flag)]
    model = Scripted(messages=iter(replies))
    return create_agent(model, [policy], system_prompt=system, middleware=middleware)


@pytest.mark.parametrize("on_flag", ["annotate", "block"])
@pytest.mark.parametrize("answer", [RIGHT, WRONG])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_agents_answer_is_checked_against_its_tools_result(on_flag, answer, is_async):
    call = AIMessage("", tool_calls=[{"name": "policy", "args": {}, "id": "1"}])
    made = agent(call, answer, on_flag=on_flag)
    *_, result, reply = (asyncio.run(made.ainvoke(ASKED)) if is_async else made.invoke(ASKED))[
        "messages"
    ]
    risk = FAST.score(QUESTION, context=POLICY, response=answer).risk
    assert (result.content, reply.response_metadata["stanchion"]["risk"]) == (POLICY, risk)
    assert (reply.content == answer) == (on_flag == "annotate" or answer == RIGHT)


@pytest.mark.parametrize("on_flag", ["annotate", "block"])
@pytest.mark.parametrize("answer", [RIGHT, WRONG])
def test_a_streaming_agent_shows_nothing_that_is_then_blocked(on_flag, answer):
    stream = agent(answer, system=POLICY, on_flag=on_flag).stream(ASKED, stream_mode="messages")
    shown = "".join(message.content for message, _ in stream)
    assert (
        shown == answer
        if (on_flag, answer) != ("block", WRONG)
        else shown.startswith("This answer")
    )
