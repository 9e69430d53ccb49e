"""Descriptions of an image, from a local model, a server or a function, each paid for once."""

import hashlib
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from stanchion._options import check_integer, check_number
from stanchion.audit.saliency._images import Pixels
from stanchion.common.lm.cache import Cached, Replies
from stanchion.common.lm.messages import NoReplyError, Request, Sampling
from stanchion.common.lm.responders import Respondent, Responder, responder_of


class Describer:
    def __init__(
        self,
        model: Respondent,
        replies: Replies,
        *,
        prompt: str,
        samples: int,
        temperature: float,
        max_tokens: int,
        seed: int,
        **placement: Any,
    ) -> None:
        self.samples = check_integer("samples", samples, 2, 256)

        def load(name: Any, **placement: Any) -> Responder:
            if not isinstance(name, str | Path):
                raise TypeError("describer must be a model's name or folder, and not a loaded one")
            from stanchion.audit.saliency._models import LocalDescriber

            return LocalDescriber(name, prompt, **placement)

        check_number("temperature", temperature, "(0, inf)")
        self._prompt = prompt
        self._sampling = Sampling(temperature=temperature, max_tokens=max_tokens, seed=seed)
        self._responder = responder_of(
            "describer",
            model,
            load=load,
            argument=lambda m: m[0]["content"][0]["image"],
            **placement,
        )
        settings = prompt, samples, temperature, max_tokens, seed
        self._cache = Cached("describer", self._responder, replies, *settings)

    def describe(self, pixels: Pixels, *, times: int = 1) -> list[list[str]]:
        """Independent samples, without the replies that are empty."""
        count, digest = self.samples * times, hashlib.sha256(pixels.tobytes()).hexdigest()
        known = self._cache.get(pixels.shape, digest, count)
        texts = known or self._draw(pixels, count, digest)
        samples = [[*filter(None, texts[k::times])] for k in range(times)]
        if min(map(len, samples)) < 2:
            raise ValueError(
                "describer gave fewer than two descriptions of an image; if it reasons first, "
                "raise max_tokens"
            )
        if not known:
            self._cache.put(pixels.shape, digest, count, reply=texts)
        return samples

    def _draw(self, pixels: Pixels, count: int, digest: str) -> list[str]:
        from PIL import Image

        seed = zlib.crc32(f"{self._sampling.seed} {digest}".encode())
        parts = [
            {"type": "image", "image": Image.fromarray(pixels)},
            {"type": "text", "text": self._prompt},
        ]
        sampling = replace(self._sampling, samples=count, seed=seed)
        (replies,) = self._responder.draw([Request([{"role": "user", "content": parts}], sampling)])
        if isinstance(replies, NoReplyError):
            raise replies
        return ["" if reply.declined else reply.text for reply in replies]
