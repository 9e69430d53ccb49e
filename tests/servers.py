"""Servers on loopback: real ones, and a mock for faults that they will not produce on demand."""

import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

import pytest
from filelock import FileLock


@contextmanager
def running(command, log):
    """Gives the base URL, once the server is healthy."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with log.open("w") as file:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen([*command, *address], stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 180
        while True:
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            try:
                urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                time.sleep(0.3)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.wait()


def installed_llama_server():
    """The one on the PATH, or else conda-forge's, which is put into this Python's environment."""
    if found := shutil.which("llama-server"):
        return found
    prefix = Path(sys.prefix, "llama.cpp")
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "bin" / "llama-server").exists():
            if not (conda := shutil.which("micromamba") or shutil.which("conda")):
                pytest.skip("needs llama-server, or micromamba or conda to install it")
            source = ["--override-channels", "-c", "conda-forge", "llama.cpp"]
            subprocess.run([conda, "create", "-qy", "-p", prefix, *source], check=True)
    return prefix / "bin" / "llama-server"


def write_gguf(model, tokenizer, path):
    """SmolLM2 in float32, so that the server computes what transformers does."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokens, merges = (
        range(len(tokenizer)),
        json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"],
    )
    kinds, added = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(tokens)))
    writer.add_token_types([kinds[token in added] for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head, and llama.cpp neighbouring pairs.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy(force=True))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def mocked(answer):
    """`answer(body)` gives a status, then texts, an object or a string, and perhaps headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body |= {"headers": dict(self.headers), "port": self.client_address[1]}
            requests.append(body)
            status, reply, *headers = answer(body)
            if isinstance(reply, list):
                reply = {"choices": [{"message": {"content": text}} for text in reply]}
            data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            for name, value in dict(*headers, **{"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/", requests
        finally:
            server.shutdown()


def by_seed(body, most=99):
    return 200, [f"{body.get('seed')} {k}" for k in range(min(most, body.get("n", 1)))]


def choice(message, reason="stop"):
    return {"choices": [{"message": message, "finish_reason": reason}]}
