"""The target search as ROME and MEMIT run it: one fact, and the whole model at every step."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from stanchion.common.lm.loading import decoder_blocks
from stanchion.repair.editing import Descent, Fact
from stanchion.repair.editing._targets import limits_of
from stanchion.repair.editing._wordings import PREFIX


def shifts(
    model: Any, tokenizer: Any, fact: Fact, layers: Sequence[int], descent: Descent | None
) -> torch.Tensor:
    def count(text: str) -> int:
        return len(tokenizer(text).input_ids)

    up_to_subject = fact.prompt[: fact.prompt.index(fact.subject)] + fact.subject
    limits = limits_of(descent, is_chat=False)
    prefixes = [prefix for prefix in ("", PREFIX) if count(prefix + up_to_subject) > 1]
    probe = fact.subject if count(fact.subject) > 1 else PREFIX + fact.subject
    whole = [tokenizer(f"{p}{fact.prompt} {fact.target_new}").input_ids for p in prefixes]
    rows = [tokens[:-1] for tokens in whole] + [tokenizer(probe).input_ids]
    # Padding on the right needs no mask, since no token looks ahead.
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)
    at = range(len(rows)), [count(p + up_to_subject) - 1 for p in prefixes] + [count(probe) - 1]
    starts = [count(prefix + fact.prompt) for prefix in prefixes]

    shares = torch.zeros(len(layers), model.config.hidden_size, requires_grad=True)
    adam = torch.optim.Adam([shares], lr=limits.step_length / shares.numel() ** 0.5)
    norms: list[torch.Tensor] = []
    before = None

    def shift(index: int, _: Any, __: Any, states: torch.Tensor) -> torch.Tensor:
        if len(norms) == index:
            norms.append(states[at][:-1].detach().mean(0).norm())
        states[at] += shares[index] * norms[index]
        return states

    with ExitStack() as hooks, torch.enable_grad():
        for index, layer in enumerate(layers):
            block = decoder_blocks(model)[layer]
            hooks.enter_context(block.register_forward_hook(partial(shift, index)))
        for _ in range(limits.max_steps):
            logits = model(ids, use_cache=False).logits
            surprises = [
                torch.nn.functional.cross_entropy(
                    row[start - 1 : len(t) - 1], torch.tensor(t[start:])
                )
                for row, t, start in zip(logits, whole, starts, strict=False)
            ]
            now = logits[-1, at[1][-1]].log_softmax(0)
            before = now.detach() if before is None else before
            loss = torch.stack(surprises).mean() + limits.drift * (now.exp() * (now - before)).sum()
            if loss * (len(whole[0]) - starts[0]) < limits.tol:
                break
            (shares.grad,) = torch.autograd.grad(loss + limits.decay * shares.norm(), shares)
            adam.step()
            with torch.no_grad():
                shares *= (limits.max_length / shares.norm()).clamp(max=1)
    return shares.detach() * torch.stack(norms)[:, None]
