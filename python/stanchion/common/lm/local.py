"""A model in this process, as a responder."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from stanchion.common.lm.batching import Tokens, by_length
from stanchion.common.lm.fingerprints import fingerprint
from stanchion.common.lm.loading import Model, Tokenizer
from stanchion.common.lm.messages import (
    NoReplyError,
    Outcome,
    Reply,
    Request,
    Sampling,
    without_thoughts,
)
from stanchion.common.lm.prompter import Prompter
from stanchion.common.lm.runner import TRIAL_TEXT, Runner
from stanchion.common.training import inference, seeded

_KEPT_SETTINGS = {
    "transformers_version",
    *(f"{kind}_token_id" for kind in ("bos", "eos", "pad", "decoder_start")),
}


class LocalModel:
    _at_once = 8

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.model, self.prompter = model, Prompter(model, tokenizer)
        self._runner = Runner(model, self.prompter.answer(TRIAL_TEXT)[0])

    @cached_property
    def identity(self) -> list[Any]:
        return [fingerprint(self.model), self.prompter.identity]

    def draw(self, requests: Sequence[Request]) -> list[Outcome]:
        found: dict[int, Outcome] = {}
        alike: dict[Sampling, dict[int, Tokens]] = defaultdict(dict)
        for k, (messages, sampling) in enumerate(requests):
            try:
                (alike[sampling][k],) = self.prompter.prompts(
                    "texts", [messages], sampling.max_tokens
                )
            except ValueError as error:
                found[k] = NoReplyError("the text is too long for the model", str(error))
        for sampling, prompts in alike.items():
            found.update(zip(prompts, self._replies([*prompts.values()], sampling), strict=True))
        return [found[k] for k in range(len(requests))]

    def answers(self, prompts: Sequence[Tokens], max_tokens: int) -> list[str]:
        """Greedy ones."""
        return [reply.text for (reply,) in self._replies(prompts, Sampling(max_tokens=max_tokens))]

    def _replies(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[Reply]]:
        found, prompter = {}, self.prompter
        for rows in by_length([len(prompt) + sampling.max_tokens for prompt in prompts]):
            drawn = self._runner.draw([prompts[k] for k in rows], sampling, prompter.ends)
            for k, (*samples, _) in zip(rows, drawn, strict=True):
                found[k] = [
                    Reply(
                        without_thoughts(prompter.opened_thoughts + prompter.text(s.tokens)),
                        s.truncated,
                    )
                    for s in samples
                ]
        return [found[k] for k in range(len(prompts))]


def generate(model: Model, sampling: Sampling, **inputs: Any) -> torch.Tensor:
    """The new tokens from transformers' own loop, which images and peft's mixed batches need.

    Whatever the checkpoint sets, but for its special tokens, is put back to having no effect.
    """
    own = model.generation_config
    defaults = own._get_default_generation_params()
    names = own.to_diff_dict().keys() & vars(type(own)()).keys() - _KEPT_SETTINGS
    options = {name: defaults.get(name) for name in names if not name.startswith("_")}
    options |= {"max_new_tokens": sampling.max_tokens, "do_sample": sampling.temperature > 0}
    if sampling.temperature:
        options |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    with inference(model), seeded(sampling.seed):
        tokens: torch.Tensor = model.generate(**options | inputs)
    return tokens[:, inputs["input_ids"].shape[1] :]
