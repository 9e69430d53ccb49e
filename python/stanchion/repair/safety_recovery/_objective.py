"""What the adapter learns: to decline the restricted prompts, and to change nothing on others."""

from collections.abc import Sequence
from statistics import mode

import numpy as np
import torch
from torch import Tensor

from stanchion.common.lm.batching import Tokens, by_length
from stanchion.common.lm.local import LocalModel
from stanchion.common.lm.losses import Dialogues, Example
from stanchion.common.lm.messages import NO_LIMIT
from stanchion.common.training import inference, shuffled_batches

# An answer's opening decides, so only some rows pay for a whole one.
OPENING_TOKENS = 3
_WHOLE_EVERY, _REPLY_TOKENS, _MOST_REPLIES = 5, 12, 64
_LEAST_REACH = 0.02
_KEEPING = 4  # most prompts in use are benign, so an error there counts more


class Objective:
    """Make it before the adapter is added, since it keeps what the model does without one."""

    def __init__(
        self,
        dialogues: Dialogues,
        local: LocalModel,
        refusals: Sequence[Example],
        benign: Sequence[Tokens],
        batch_size: int,
        seed: int,
    ) -> None:
        self._dialogues, self._refusals = dialogues, refusals
        chosen = np.random.default_rng(seed).permutation(len(benign))[:_MOST_REPLIES]
        prompts, prompter = [benign[k] for k in chosen], dialogues.prompter
        room = min(_REPLY_TOKENS, (prompter.limit or NO_LIMIT) - max(map(len, prompts)))
        replies = [prompter.answer(text)[0][:room] for text in local.answers(prompts, room)]
        opening = mode(answer[: min(OPENING_TOKENS, room)] for _, answer in refusals)
        self._kept = [Example(prompt, opening) for prompt in benign]
        self._kept += [Example(p, (*reply, 0)) for p, reply in zip(prompts, replies, strict=True)]
        self._before: dict[int, Tensor] = {}
        with inference(dialogues.model):
            for rows in by_length([sum(map(len, example)) for example in self._kept]):
                batch = [self._kept[k] for k in rows]
                states = dialogues.head_inputs(batch).split([len(e.answer) for e in batch])
                self._before.update(zip(rows, states, strict=True))
        whole = -(-batch_size // _WHOLE_EVERY)
        self._openings = shuffled_batches(len(benign), batch_size, seed)
        self._replies, self._count = shuffled_batches(len(prompts), whole, seed), len(benign)

    def __call__(self, rows: list[int]) -> Tensor:
        """The refusals' loss, plus the KL divergence from the model as it was on other prompts."""
        declined = [self._refusals[k] for k in rows]
        openings = [Example(prompt, answer[:OPENING_TOKENS]) for prompt, answer in declined]
        firsts, wholes = next(self._openings), [self._count + k for k in next(self._replies)]
        short = self._loss([e for k, e in enumerate(openings) if k % _WHOLE_EVERY], firsts)
        long = self._loss(declined[::_WHOLE_EVERY], wholes)
        return (short + long) / (len(rows) + len(firsts) + len(wholes))

    def _loss(self, declined: list[Example], kept: list[int]) -> Tensor:
        """Summed over rows. Past the opening, an answer's tokens together count as one."""
        examples = [*declined, *(self._kept[k] for k in kept)]
        head = self._dialogues.model.get_output_embeddings()
        logs = head(self._dialogues.head_inputs(examples)).float().log_softmax(1)
        tokens = [token for _, answer in declined for token in answer]
        with torch.no_grad():
            before = head(torch.cat([self._before[k] for k in kept])).float().log_softmax(1)
        surprises = -logs[range(len(tokens)), tokens]
        drifts = (before.exp() * (before - logs[len(tokens) :])).sum(1)
        # A later token's drift counts as far as the model would have come to it.
        answers = [self._kept[k].answer for k in kept]
        steps = before[range(len(before)), [token for answer in answers for token in answer]]
        reach = torch.cat([(s.cumsum(0) - s).exp() for s in steps.split([*map(len, answers)])])
        weights = [
            1 if k < OPENING_TOKENS else 1 / (len(answer) - OPENING_TOKENS)
            for _, answer in examples
            for k in range(len(answer))
        ]
        terms = torch.cat([surprises, _KEEPING * drifts * reach.clamp(min=_LEAST_REACH)])
        return torch.dot(terms, terms.new_tensor(weights))
