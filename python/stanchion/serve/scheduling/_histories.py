"""A gateway's length histories: one for each model, all in one file."""

import copy
from pathlib import Path

from stanchion.common.files.stored import load_state, save_state
from stanchion.serve.scheduling._predictor import FORMAT_VERSION, KIND, LengthPredictor

_MOST_MODELS, _LONGEST_NAME = 32, 256
_OTHERS = "*"  # for the models beyond those


class Histories:
    """`first` goes to the first model that finishes a request, unless a file names its model."""

    def __init__(self, first: LengthPredictor) -> None:
        self._first, self._by_model = first, dict[str, LengthPredictor]()
        self._blank = self._new()

    @classmethod
    def load(cls, path: Path, embedder: str | None) -> "Histories":
        histories = cls(LengthPredictor.load(path, embedder=embedder))
        details, arrays = load_state(path, KIND, FORMAT_VERSION)
        for number, model in enumerate(details.get("models", ())):
            histories.learning(model)._restore(arrays, number)
        return histories

    def __len__(self) -> int:
        return sum(map(len, self._by_model.values() or [self._first]))

    def predicting(self, model: str) -> LengthPredictor:
        if not self._by_model:
            return self._first
        return self._by_model.get(self._key(model), self._blank)

    def learning(self, model: str) -> LengthPredictor:
        """Only an answer makes a history, so names that the upstream refuses take no room."""
        if (key := self._key(model)) not in self._by_model:
            self._by_model[key] = self._new() if self._by_model else self._first
        return self._by_model[key]

    def save(self, path: Path) -> None:
        details, arrays = self._first._stored()
        for number, predictor in enumerate(self._by_model.values()):
            arrays |= predictor._stored(number)[1]
        save_state(path, KIND, FORMAT_VERSION, details | {"models": [*self._by_model]}, arrays)

    def _key(self, model: str) -> str:
        name = model[:_LONGEST_NAME].encode(errors="replace").decode()
        return name if name in self._by_model or len(self._by_model) < _MOST_MODELS else _OTHERS

    def _new(self) -> LengthPredictor:
        (predictor := copy.copy(self._first))._forget()  # which shares the embedder
        return predictor
