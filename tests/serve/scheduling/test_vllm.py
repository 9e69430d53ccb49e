"""Opt in with $STANCHION_VLLM_PYTHON: an interpreter that has vLLM and this package."""

import json
import os
import subprocess

import pytest

from stanchion.serve.scheduling import LengthPredictor

PYTHON = os.environ.get("STANCHION_VLLM_PYTHON")
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}
PROGRAM = """
import json, sys
from vllm import EngineArgs, LLMEngine, SamplingParams

engine = LLMEngine.from_engine_args(EngineArgs(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", enforce_eager=True, max_num_seqs=1,
    max_model_len=256, kv_cache_memory_bytes=2**26, gpu_memory_utilization=0.1,
    scheduler_cls=sys.argv[2] or None,
))
for name, limit in [("long", 24), ("aborted", 30), ("middling", 9), ("short", 2)]:
    greedy = SamplingParams(temperature=0, max_tokens=limit)
    engine.add_request(name, "The rivers of Europe are", greedy)
engine.abort_request(["aborted"])
answers = {}
while engine.has_unfinished_requests():
    answers |= {o.request_id: list(o.outputs[0].token_ids) for o in engine.step() if o.finished}
engine.engine_core.shutdown()
with open(sys.argv[1], "w") as file:
    json.dump(answers, file)
"""


@pytest.mark.skipif(not PYTHON, reason="STANCHION_VLLM_PYTHON is not set")
def test_vllm_serves_by_index_with_the_same_tokens(tmp_path):
    history, output = tmp_path / "history.safetensors", tmp_path / "answers.json"

    def serve(scheduler):
        variables = os.environ | SETTINGS | {"STANCHION_HISTORY": str(history)}
        subprocess.run([PYTHON, "-c", PROGRAM, output, scheduler], env=variables, check=True)
        return json.loads(output.read_text())

    by_index, in_turn = serve("stanchion.serve.scheduling.vllm.SageSched"), serve("")
    assert [*by_index] == [*in_turn][::-1] == ["short", "middling", "long"]
    assert by_index == in_turn
    assert len(LengthPredictor.load(history)) == 3
