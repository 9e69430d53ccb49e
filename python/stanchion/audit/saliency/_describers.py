"""Descriptions of an image, from a local model, a server or a function, each paid for once."""

import base64
import hashlib
import io
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stanchion._options import check_integer, check_number
from stanchion.audit.saliency._images import Pixels
from stanchion.common.lm.server import ChatServer, Draw
from stanchion.common.extras import require_extra
from stanchion.common.lm.grades import without_thoughts
from stanchion.common.lm.cache import Replies, function_identity

DescriberModel = str | Path | ChatServer | Callable[[Any], str]

_LONGEST_SIDE_SENT = 1536


class Describer:
    def __init__(
        self,
        model: DescriberModel,
        replies: Replies,
        *,
        prompt: str,
        samples: int,
        temperature: float,
        max_tokens: int,
        seed: int,
        device: str | None,
    ) -> None:
        self.samples = check_integer("samples", samples, 2, 256)
        self._temperature = check_number("temperature", temperature, "(0, inf)")
        self._max_tokens = check_integer("max_tokens", max_tokens, 1)
        self._replies, self._prompt, self._seed = replies, prompt, check_integer("seed", seed, 0)
        self._draw: Callable[[Pixels, int, float, int], list[str]]
        if isinstance(model, ChatServer):
            self._server, self._draw, identity = model, self._from_server, model._identity()
        elif isinstance(model, str | Path):
            require_extra("models")
            from stanchion.audit.saliency._models import LocalDescriber

            self._draw = local = LocalDescriber(model, prompt, max_tokens, device)
            identity = [local.identity]
        elif callable(model) and not hasattr(model, "generation_config"):
            self._function, self._draw, identity = (
                model,
                self._from_function,
                function_identity(model),
            )
        else:
            raise TypeError(
                "describer must be a model's name or folder, a ChatServer or a function, got "
                f"{type(model).__name__}"
            )
        self._identity = [identity, prompt, samples, temperature, max_tokens, seed]

    def describe(self, pixels: Pixels, *, times: int = 1) -> list[list[str]]:
        """Independent samples, without the replies that are empty."""
        count, digest = self.samples * times, hashlib.sha256(pixels.tobytes()).hexdigest()
        question = [self._identity, pixels.shape, digest, count]
        texts: list[str] | None = self._replies.get(question)
        if is_new := texts is None:
            texts = self._draw(
                pixels, count, self._temperature, zlib.crc32(f"{self._seed} {digest}".encode())
            )
        plain = [without_thoughts(text) if isinstance(text, str) else "" for text in texts or []]
        samples = [[*filter(None, plain[k::times])] for k in range(times)]
        if min(map(len, samples)) < 2:
            raise ValueError(
                "describer gave fewer than two descriptions of an image; if it reasons first, "
                "raise max_tokens"
            )
        if is_new:
            self._replies.put(question, plain)
        return samples

    def _from_function(self, pixels: Pixels, count: int, *_: float) -> list[str]:
        from PIL import Image

        return [self._function(Image.fromarray(pixels)) for _ in range(count)]

    def _from_server(self, pixels: Pixels, count: int, temperature: float, seed: int) -> list[str]:
        from PIL import Image

        image, file = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail((_LONGEST_SIDE_SENT,) * 2)
        image.save(file, "JPEG", quality=95)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": self._prompt},
        ]
        draw = Draw(
            [{"role": "user", "content": parts}], count, temperature, 1.0, self._max_tokens, seed
        )
        (replies,) = self._server._draw([draw])
        if isinstance(replies, ValueError):
            raise replies
        return [reply.text for reply in replies]
