"""The options of commands that can ask a model on an OpenAI-compatible server."""

import json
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
Retries = Annotated[int, Option(help="Further tries of a failed request.")]
ExtraBody = Annotated[str, Option(metavar="JSON", help="Fields to add to each request.")]
Cache = Annotated[
    Path | None,
    Option(help="Keeps the model's replies, so that a run resumes. [default: beside the output]"),
]


def model_at(
    name: str,
    server: str | None,
    api_key_variable: str,
    concurrency: int,
    retries: int,
    extra_body: str,
) -> str | ChatServer:
    if server is None:
        return name
    try:
        fields = json.loads(extra_body)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"--extra-body must be a JSON object, got {extra_body!r}")
    return ChatServer(
        server,
        name,
        api_key_variable=api_key_variable,
        concurrency=concurrency,
        retries=retries,
        extra_body=fields,
    )


def cache_beside(output: Path) -> Path:
    return output.with_name(f"{output.stem}.replies.jsonl")
