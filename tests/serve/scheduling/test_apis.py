import json

import pytest

from stanchion.common.events import Splitter
from stanchion.serve.scheduling._replies import Tally
from stanchion.serve.scheduling._requests import demand_of


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"prompt": "x" * 40, "max_tokens": 7}, (10, "x" * 40, 7)),
        ({"prompt": [5, 6, 7], "max_tokens": -1}, (3, None, None)),
        (
            {
                "messages": [{"content": "a" * 8}, {"content": [{"text": "b" * 4}, {"image": 1}]}],
                "max_completion_tokens": 3,
            },
            (3, "bbbb", 3),
        ),
        ({"messages": [{"tool_calls": ["x" * 396]}]}, (100, None, None)),
        ({"input": "a" * 8, "instructions": "b" * 8, "max_output_tokens": 5}, (4, "a" * 8, 5)),
        ({"input": [{"role": "user", "content": [{"text": "a" * 8}]}]}, (2, "a" * 8, None)),
        (
            {"system": [{"text": "b" * 8}], "messages": [{"content": [{"content": "aaaa"}]}]},
            (3, "aaaa", None),
        ),
        ({"text": "aaaa", "sampling_params": {"max_new_tokens": 9}}, (1, "aaaa", 9)),
        ({"messages": [None, {"content": None}], "max_tokens": "many"}, (0, None, None)),
    ],
)
def test_a_request_is_sized_whatever_its_shape(body, expected):
    assert demand_of(body)[:3] == expected


def test_a_stream_is_counted_wherever_it_is_cut():
    deltas = [{"role": "assistant"}, {"content": "é"}, {"reasoning": "b"}, {"content": "c"}]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events.append({"choices": [{"delta": {}, "finish_reason": "length"}]})
    stream = "".join(f"data: {json.dumps(e, ensure_ascii=False)}\r\n\r\n" for e in events).encode()
    for cut in range(len(stream) - 2):
        tally, splitter = Tally(), Splitter()
        for event in (first := splitter.feed(stream[:cut])):
            tally.read_event(event)
        assert all(event.endswith(b"\r\n\r\n") for event in first)
        assert (tally.outcome(), tally.has_ended) == (None, False)
        for event in (rest := splitter.feed(stream[cut:])):
            tally.read_event(event)
        assert b"".join(first + rest) == stream
        assert tally.outcome() == (3, True)
    tally.read_event(b'data: {"choices": [], "usage": {"completion_tokens": 9}}\n\n')
    assert tally.outcome() == (9, True)
