"""The options of commands that can ask a model on an OpenAI-compatible server."""

from pathlib import Path
from typing import Annotated

from typer import Option

from stanchion import ChatServer

Server = Annotated[
    str | None,
    Option(metavar="URL", help="An OpenAI-compatible API, on which models' names are looked up."),
]
ApiKeyVariable = Annotated[str, Option(help="The environment variable with the server's key.")]
Concurrency = Annotated[int, Option(help="Requests to the server at a time.")]
Cache = Annotated[
    Path | None,
    Option(help="Keeps the model's replies, so that a run resumes. [default: beside the output]"),
]


def model_at(
    name: str, server: str | None, api_key_variable: str, concurrency: int
) -> str | ChatServer:
    if server is None:
        return name
    return ChatServer(server, name, api_key_variable=api_key_variable, concurrency=concurrency)


def cache_beside(output: Path) -> Path:
    return output.with_name(f"{output.stem}.replies.jsonl")
