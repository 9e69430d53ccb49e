import asyncio
import re
from pathlib import Path

import pytest

from stanchion.serve.scheduling import _replay, replay
from stanchion.serve.scheduling._live import Client
from stanchion.serve.scheduling._passes import Passes
from stanchion.serve.scheduling._replies import Tally

FIXTURES = Path(__file__).parents[2] / "fixtures"


def test_a_replay_measures_a_real_engine(llama_server, write_rows, stanchion):
    prompts = write_rows([{"prompt": f"Name {k} rivers."} for k in range(12)])
    found = replay(prompts, llama_server, seeds=2, max_tokens=6)
    assert (found.slots, found.requests, len(found.runs)) == (2, 6, 10)
    assert found.equal_answers > 0.6
    assert all(0 < run["mean_ttlt"] <= run["p99_ttlt"] for run in found.runs)
    rows = [{"arrival": k, "input_tokens": 5, "output_tokens": 1 + k % 3} for k in range(10)]
    code, out, _ = stanchion(
        "schedule", "replay", write_rows(rows), "--server", llama_server, "--seeds", 2
    )
    assert (code, "A run had 5 requests" in out) == (0, True)


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_replay_gives_each_prompt_its_own_limit(write_rows, is_timed):
    rows = [{"prompt": f"Say {k}", "max_tokens": k or None} for k in range(7)]
    for k, row in enumerate(rows if is_timed else []):  # the request with no output is left out
        row |= {"arrival": -k, "input_tokens": 2, "output_tokens": int(k != 3)}
    bodies, _ = _replay._read(write_rows(rows), 10, 99)
    assert len(bodies) == 6
    for body in bodies:
        assert body["max_tokens"] == (int(body["messages"][0]["content"][-1]) or 99)
    rows[1]["max_tokens"] = 0
    with pytest.raises(ValueError, match="line 2: max_tokens must be a whole number above 0"):
        _replay._read(write_rows(rows), 10, 99)


def test_a_replay_that_is_cut_off_goes_on(llama_server, write_rows, tmp_path, monkeypatch):
    prompts = write_rows([{"prompt": f"Name {k} rivers."} for k in range(12)])
    options = {"seeds": 2, "max_tokens": 6, "checkpoint": (file := tmp_path / "passes")}
    ask, answers, most = Client._ask, [], 24  # six requests in each of four passes

    async def until_cut_off(*arguments):
        if len(answers) == most:
            raise TimeoutError
        answers.append(answer := await ask(*arguments))
        return answer

    monkeypatch.setattr(Client, "_ask", until_cut_off)
    with pytest.raises(ConnectionError):
        replay(prompts, llama_server, **options)
    assert b"rivers" not in (saved := file.read_bytes())
    for change, cause in [({"max_tokens": 7}, "set of requests"), ({"load": 0.5}, "load")]:
        with pytest.raises(ValueError, match=f"checkpoint of another {cause}"):
            replay(prompts, llama_server, **options | change)
    with pytest.raises(ValueError, match="not a saved replay checkpoint"):
        replay(prompts, llama_server, **options | {"checkpoint": prompts})
    assert (file.read_bytes(), prompts.exists()) == (saved, True)
    most = None
    found = replay(prompts, llama_server, **options)
    assert (len(answers), file.exists()) == (36, False)
    # The second seed goes through the gateway first.
    passes = [answers[start : start + 6] for start in (12, 18, 30, 24)]
    assert [run["mean_ttlt"] for run in found.runs if "," not in run["way"]] == pytest.approx(
        [sum(answer.last_token for answer in each) / 6 for each in passes]
    )


def test_no_pass_finds_its_prompts_in_the_servers_cache(llama_server, write_rows, monkeypatch):
    counts = []

    def read_event(tally, event, read=Tally.read_event):
        counts.extend(map(int, re.findall(rb'"cache_n":(\d+)', event)))
        read(tally, event)

    monkeypatch.setattr(Tally, "read_event", read_event)
    prompts = write_rows([{"prompt": f"Name {k} lakes."} for k in range(4)])
    replay(prompts, llama_server, seeds=2, max_tokens=2)
    assert set(counts) == {0}


def test_a_server_that_refuses_unknown_fields_is_measured(real_server, write_rows):
    url, model = real_server
    prompts = write_rows([{"prompt": f"Name {k} lakes."} for k in range(4)])
    assert replay(prompts, url, model=model, slots=1, seeds=2, max_tokens=2).equal_answers == 1


def test_a_checkpoint_of_version_1_opens():
    passes = Passes(FIXTURES / "replay_checkpoint_v1.safetensors", {"model": "m", "load": 0.9})
    assert asyncio.run(passes.once("first", None)) == [(0.25, 1.5, 12, 6, 2**48 - 1)]
