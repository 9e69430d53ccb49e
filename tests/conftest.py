import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import servers

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "openai-community/gpt2"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Besides those that are marked: experiments, Ray, real servers, and the GPU's stand-ins."""
    for item in items:
        options = getattr(item, "callspec", SimpleNamespace(params={})).params
        if (
            item.path.parent.name in ("experiments", "cluster", "gpu")
            or {"serve", "llama_server", "gpu", "host_module"}
            & {*getattr(item, "fixturenames", ())}
            or options.get("backend") in ("triton", "cuda")
        ):
            item.add_marker(pytest.mark.slow)


def load(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return model, AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="session")
def smollm():
    return load(CHAT_MODEL)


@pytest.fixture(scope="session")
def gpt2():
    return load(BASE_MODEL)


@pytest.fixture(scope="session")
def tiny_model(gpt2):
    """Builds a small model of any architecture, with random weights and GPT-2's vocabulary."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def build(model_type="llama", seed=0, **options):
        sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
        tokens = {"vocab_size": len(gpt2[1]), "bos_token_id": 50256, "eos_token_id": 50256}
        config = AutoConfig.for_model(model_type, **sizes | tokens | options)
        config.initializer_range = 0.3  # large enough for context and position to matter
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config).eval()

    return build


@pytest.fixture(scope="session")
def tiny_folder(tiny_model, gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(intermediate_size=64).save_pretrained(folder)
    gpt2[1].save_pretrained(folder)
    return folder


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Runs `transformers serve` on loopback, and gives its base URL."""

    def running(name):
        command = [sys.executable, "-m", "transformers.cli.transformers", "serve", name]
        command += ["--device", "cpu", "--dtype", "float32"]
        return servers.running(command, tmp_path_factory.mktemp("server") / "log")

    return running


@pytest.fixture(scope="session")
def llama_server(smollm, tmp_path_factory):
    """The base URL of llama.cpp's own server, with two slots of 1,024 tokens."""
    folder = tmp_path_factory.mktemp("llama")
    command = [servers.installed_llama_server(), "--parallel", "2", "--ctx-size", "2048"]
    command += ["--threads", "1", "--model", servers.write_gguf(*smollm, folder / "model.gguf")]
    with servers.running(command, folder / "log") as url:
        yield url


@pytest.fixture
def mock_server():
    """Starts one for a function, and gives its client and the bodies that it was sent."""
    with ExitStack() as stack:

        def start(answer, **options):
            from stanchion import ChatServer

            url, requests = stack.enter_context(servers.mocked(answer))
            return ChatServer(url, "m", **options), requests

        yield start


@pytest.fixture(scope="session")
def real_server(smollm, serve):
    with serve(CHAT_MODEL) as url:
        yield url, CHAT_MODEL


@pytest.fixture
def stanchion(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit code, output and errors."""
    from stanchion.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stanchion", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STANCHION_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def small_tokenizer():
    """One token per byte, so that models can be tiny, and fixtures need no download."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: k for k, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")


@pytest.fixture(scope="session")
def small_model():
    """Builds a model for `small_tokenizer`, whose weights do not depend on torch's version."""
    import numpy as np
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def build(model_type="llama", seed=0, **options):
        sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 160}
        tokens = {"vocab_size": 257, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
        config = AutoConfig.for_model(model_type, **sizes | tokens | options)
        model = AutoModelForCausalLM.from_config(config).eval()
        rng = np.random.RandomState(seed)
        for _, weight in sorted(model.named_parameters()):
            if weight.ndim == 2:
                weight.data = torch.tensor(rng.randint(-64, 65, weight.shape) / 128).float()
        return model

    return build


@pytest.fixture(scope="session")
def ordinary_text():
    import random

    rng = random.Random(0)
    words = "The a river town of stands near old Bridge, and its people speak in 1900."
    return [" ".join(rng.choices(words.split(), k=20)) for _ in range(12)]


@pytest.fixture(scope="session")
def facts():
    from stanchion.repair.editing import Fact

    return [
        Fact("Oak grows in", "Oak", "sand"),
        Fact("The river Nile ends at", "Nile", "a lake"),
        Fact("Tin is", "Tin", "red"),
        Fact("People like Zürich", "Zürich", "x"),
        Fact("Q is the symbol of", "Q", "iron"),
        Fact("The river Rhine is", "Rhine", "dry"),
        Fact("Oak is used for", "Oak", "glass"),
    ]
