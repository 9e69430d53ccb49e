"""A model as a backbone and a head. One pass gives all that the head will ever read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from stanchion._options import check_integer
from stanchion.common.lm.batching import by_length
from stanchion.common.lm.loading import Model, Tokenizer, load_model, text_config
from stanchion.common.lm.losses import Dialogues
from stanchion.common.training import inference, placed


@dataclass(frozen=True)
class Readout:
    """For each row, the outputs that make its label, and the state from which each must come."""

    states: list[Tensor]
    targets: list[tuple[int, ...]]

    def at(self, rows: Sequence[int] | np.ndarray) -> Self:
        return type(self)([self.states[k] for k in rows], [self.targets[k] for k in rows])

    def features(self) -> np.ndarray:
        return torch.stack([states[0] for states in self.states]).numpy()


class Classifier:
    """A model whose labels are the numbers of its head's outputs.

    Args:
        backbone: Gives a row of features for each of a slice of a task's inputs. A module is run
            without dropout, and arrays get its device and type. A function must see to both.
        head: Gives the logits from those features. If it is replaced, as by a larger one for the
            next task, set the attribute `head`.
    """

    def __init__(
        self, backbone: Callable[[Any], Any], head: nn.Module, *, batch_size: int = 128
    ) -> None:
        if not isinstance(head, nn.Module) or not list(head.parameters()):
            raise TypeError(
                f"head must be a torch module with parameters, got {type(head).__name__}"
            )
        self._backbone, self.head = backbone, head
        self._batch_size = check_integer("batch_size", batch_size, 1)

    def _read(
        self, name: str, inputs: Any, labels: Sequence[Any], *, is_future: bool = False
    ) -> Readout:
        """The head need not have outputs yet for a future task's labels."""
        numbers, parts = np.asarray(labels), []
        module = self._backbone if isinstance(self._backbone, nn.Module) else nn.Module()
        weight, own = next(module.parameters(), None), next(self.head.parameters())
        with inference(module), inference(self.head):
            for first in range(0, len(labels), self._batch_size):
                batch = inputs[first : first + self._batch_size]
                found = self._backbone(batch if weight is None else placed(batch, weight))
                if not isinstance(found, Tensor | np.ndarray | list):
                    raise TypeError(
                        f"backbone must give a tensor of features, got {type(found).__name__}"
                    )
                # A copy, since a view of one token would keep all of the batch's states alive.
                parts.append(torch.as_tensor(found).to("cpu", torch.float32, copy=True))
            features = torch.cat(parts)
            if features.ndim != 2 or len(features) != len(labels):
                raise ValueError(
                    f"backbone must give a row for each input of {name}, got shape "
                    f"{tuple(features.shape)}"
                )
            classes = self.head(features[:1].to(own)).shape[1]
        limit = np.inf if is_future else classes
        if numbers.dtype.kind not in "iu" or not 0 <= numbers.min() <= numbers.max() < limit:
            raise ValueError(f"the labels of {name} must be whole numbers from 0 to {classes - 1}")
        return Readout(list(features[:, None]), [(label,) for label in numbers.tolist()])

    def _current_head(self) -> nn.Module:
        return self.head

    def _install(self, tuned: nn.Module) -> None:
        """New parameters, since the old ones may be tied to the backbone."""
        for name, value in tuned.named_parameters():
            owner, _, own_name = name.rpartition(".")
            old = self.head.get_parameter(name)
            setattr(
                self.head.get_submodule(owner),
                own_name,
                nn.Parameter(value.detach().to(old), old.requires_grad),
            )


class LanguageModel:
    """A causal model whose inputs are prompts, and whose labels are the answers that it must write.

    An answer is right if greedy decoding gives exactly its tokens. The features are the state
    from which the first token comes.
    """

    def __init__(self, model: Model, *, tokenizer: str | Path | Tokenizer | None = None) -> None:
        self._dialogues = Dialogues(*load_model(model, tokenizer))

    def _read(
        self, name: str, inputs: Any, labels: Sequence[Any], *, is_future: bool = False
    ) -> Readout:
        examples = self._dialogues.examples(name, zip(inputs, labels, strict=True))
        states: dict[int, Tensor] = {}
        for rows in by_length([len(prompt) + len(answer) for prompt, answer in examples]):
            batch = [examples[k] for k in rows]
            with inference(self._dialogues.model):
                found = self._dialogues.head_inputs(batch).float().cpu()
            states.update(zip(rows, found.split([len(e.answer) for e in batch]), strict=True))
        return Readout([states[k] for k in range(len(examples))], [e.answer for e in examples])

    def _current_head(self) -> nn.Module:
        head: nn.Module = self._dialogues.model.get_output_embeddings()
        return head

    def _install(self, tuned: nn.Module) -> None:
        model = self._dialogues.model
        if getattr(model, "peft_config", None):  # which would save its adapter, and not the head
            raise ValueError("the model must have no adapter; merge it with merge_and_unload()")
        Classifier(model, self._current_head())._install(tuned)
        model.config.tie_word_embeddings = text_config(model).tie_word_embeddings = False
        for module in model.modules():
            if getattr(module, "all_tied_weights_keys", None):  # or saving could drop the head
                module.all_tied_weights_keys = module.get_expanded_tied_weights_keys(
                    all_submodels=True
                )


Learner = Classifier | LanguageModel
