"""The detector."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stanchion._options import DeviceMap, check_integer, check_number
from stanchion.audit.hallucination import _files, _settings
from stanchion.audit.hallucination._calibration import Calibration
from stanchion.audit.hallucination._logs import Columns, Log, rows_of
from stanchion.audit.hallucination._pipeline import Pipeline
from stanchion.audit.hallucination._results import Detection
from stanchion.audit.hallucination._rows import output_row
from stanchion.audit.hallucination._scores import MAX_SAMPLES
from stanchion.audit.hallucination.checking.checker import Checker
from stanchion.common.extras import require_extra
from stanchion.common.files.fields import Row
from stanchion.common.files.stored import digest
from stanchion.common.lm.messages import Sampling
from stanchion.common.lm.server import ChatServer

if TYPE_CHECKING:
    from stanchion.audit.hallucination._language_model import LanguageModel


class Detector:
    """Judges a response, sentence by sentence, against its context and against other samples.

    The samples come from the question's own `samples`; failing that from `server`; failing that
    from `model`. A response that has a context needs none. Without a context, a model that is
    consistently wrong is not detected.

    Args:
        model: The Hugging Face causal model that draws samples and supplies their token states: its
            name, its folder, or the loaded model, which is left unchanged. By default
            HuggingFaceTB/SmolLM2-360M-Instruct, or none if `fast` is set.
        fast: Finds the risk from words alone, without the two small models that otherwise read.
        tokenizer: A name, folder or tokenizer; by default the one stored with the model.
        server: Draws the answers in place of `model`.
        samples: How many answers to draw, from 2 to 256. By default ten, and none for a response
            that has a context.
        temperature: For drawing; by default 1. The model's own generation settings are not applied.
        top_p: Draw from the likeliest tokens that together have this probability; by default 1.
        max_tokens: The longest answer drawn. Longer ones are cut there, and counted as truncated.
            By default 64 for a plain question, while a log is repeated without that limit.
        instruction: Text before each plain question; "" for none. By default, a built-in
            instruction and three examples ask for an answer of a few words.
        layer: Which `hidden_states` to compare; by default the middle one.
        nli_model: The name or folder of an NLI classifier, to add semantic entropy.
        calibration: A `Calibration` or its file, to add `p_wrong`. It brings the settings that
            it was fitted with, for all the arguments that you leave out but `server`.
        error_rate: The share of wrong answers to allow among those not `flagged`.
        seed: With the prompt, it decides the samples.
        device: For a model given by name; by default an accelerator, if there is one.
        device_map: For a model given by name, as in transformers: "auto" spreads it over GPUs.
        dtype: For a model given by name; by default float32 on a CPU, and else the checkpoint's.
    """

    def __init__(
        self,
        model: str | Path | Any = None,
        *,
        fast: bool = False,
        tokenizer: str | Path | Any = None,
        server: ChatServer | None = None,
        samples: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        instruction: str | None = None,
        layer: int | None = None,
        nli_model: str | Path | None = None,
        calibration: Calibration | str | Path | None = None,
        error_rate: float | None = None,
        seed: int = 0,
        device: str | Any = None,
        device_map: DeviceMap = None,
        dtype: str | Any = None,
    ) -> None:
        if server is not None and not isinstance(server, ChatServer):
            raise TypeError(f"server must be a stanchion.ChatServer, got {type(server).__name__}")
        if instruction is not None and not isinstance(instruction, str):
            raise TypeError(f"instruction must be text, got {instruction!r}")
        if isinstance(calibration, str | Path):
            calibration = Calibration.load(calibration)
        self._calibration, self._threshold = calibration, None
        if error_rate is not None:
            if calibration is None:
                raise ValueError("error_rate needs a calibration")
            self._threshold = calibration.threshold(error_rate)
        brought = {} if calibration is None else calibration._options()

        def chosen(name: str, given: Any, default: Any = None) -> Any:
            return next((v for v in (given, brought.get(name)) if v is not None), default)

        fast, always_draws = fast or brought.get("fast", False), samples is not None
        model, layer = chosen("model", model), chosen("layer", layer)
        nli_model, instruction = chosen("nli_model", nli_model), chosen("instruction", instruction)
        count = chosen("samples", samples, _settings.SAMPLES)
        temperature = chosen("temperature", temperature, _settings.TEMPERATURE)
        max_tokens = chosen("max_tokens", max_tokens)
        sampling = Sampling(
            samples=check_integer("samples", count, 2, MAX_SAMPLES),
            temperature=check_number("temperature", temperature, "[0.01, 100]"),
            top_p=chosen("top_p", top_p, _settings.TOP_P),
            max_tokens=chosen("max_tokens", max_tokens, _settings.MAX_TOKENS),
            seed=seed,
        )
        placement = {"device": device, "device_map": device_map, "dtype": dtype}
        load_model = semantic_entropy = None
        # The default model waits for a row that needs it, as one with a context does not.
        self._is_lazy = all(each is None for each in (model, tokenizer, layer, device_map, dtype))
        if model is not None or not fast:
            require_extra("models")
            name = _settings.MODEL if model is None else model
            load_model = cache(partial(_language_model, name, tokenizer, layer, placement))
            device = device if self._is_lazy else load_model().device
        if nli_model is not None:
            require_extra("models")
            from stanchion.audit.hallucination import _meanings
            from stanchion.audit.hallucination.checking.entailment import Entailment

            semantic_entropy = partial(_meanings.semantic_entropy, Entailment(nli_model, device))
        self._pipeline = Pipeline(
            Checker(fast=fast, device=device),
            load_model,
            server,
            semantic_entropy,
            sampling,
            always_draws := always_draws or brought.get("always_draws", False),
            instruction,
            max_tokens is not None,
        )
        self._own_settings = {
            "checker": self._pipeline.checker.identity,
            "server_model": None if server is None else server.model,
            "extra_body": digest(server._extra_body) if server else None,
            "nli_model": None if nli_model is None else str(nli_model),
            "instruction": instruction,
            **asdict(sampling),
            "log_max_tokens": None if max_tokens is None else sampling.max_tokens,
            "always_draws": always_draws,
            "calibration": None if calibration is None else calibration._digest(),
            "error_rate": error_rate,
        }
        if calibration is not None:
            calibration._require_settings(self._settings(calibration._needs_model))

    def _settings(self, with_model: bool) -> dict[str, Any]:
        """Those of a model that is not loaded yet are left out, unless they are asked for."""
        if self._pipeline.load_model is None:
            return dict.fromkeys(_settings.OF_THE_MODEL) | self._own_settings
        is_wanted = with_model or not self._is_lazy
        return (self._pipeline.load_model().settings if is_wanted else {}) | self._own_settings

    def score(
        self,
        question: str,
        *,
        context: str | Sequence[str] | Row | None = None,
        response: str | None = None,
        samples: Sequence[str] | None = None,
    ) -> Detection:
        """Scores one question, or raises ValueError. `score_rows` is faster for many.

        Args:
            context: What the response must rest on: a text, a list of passages, or a record.
            response: The answer to judge.
            samples: Other answers to the question, if you already have them.
        """
        row = {"question": question, "context": context, "response": response, "samples": samples}
        ((_, result),) = self._run([row])
        if isinstance(result, Exception):
            raise result
        return result

    def score_rows(
        self, rows: Iterable[Row], *, columns: Columns = None
    ) -> Iterator[dict[str, Any]]:
        """Yields each row, in order, with the fields of its `Detection` added.

        A row has `question`, and optionally `context`, `response` and `samples`; or it is from a
        log of OpenAI's messages or batches, ShareGPT, Ragas or DeepEval. One that cannot
        be scored gets None for every signal, and the reason in `detect_error`. Rows are read and
        scored a few at a time, as the result is consumed. With a server, ConnectionError stops
        a run whose first ten rows all fail for one cause.

        Args:
            columns: Where other rows keep these, such as `{"response": "result.text"}`.
        """
        scored = self._scored(rows_of(rows, columns))
        return _files.stopped_early(scored, is_on=self._pipeline.server is not None)

    def score_file(
        self,
        source: str | Path | Sequence[str | Path],
        output: str | Path,
        *,
        columns: Columns = None,
        overwrite: bool = False,
        progress: bool = False,
    ) -> _files.RunSummary:
        """`score_rows` from one table or several to a JSON Lines or CSV file.

        If the output is an earlier run of the same rows and settings, it is continued, and its
        failed rows are tried again. Any other file is refused, unless `overwrite` is set.
        """
        return _files.score_file(
            self._scored,
            self._settings,
            Log(source, columns),
            Path(output),
            overwrite=overwrite,
            progress=progress,
        )

    def _scored(self, rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        return (self._output(row, result) for row, result in self._run(rows))

    def _output(self, row: Row, result: Detection | Exception) -> dict[str, Any]:
        has_samples = isinstance(result, Detection) and bool(result.samples)
        return output_row(row, result, self._settings(has_samples))

    def _run(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Detection | Exception]]:
        for row, result in self._pipeline.run(rows):
            if self._calibration is not None and isinstance(result, Detection):
                scored = self._output(row, result)
                try:
                    result = replace(result, **self._calibration._judge(scored, self._threshold))
                except ValueError as error:
                    result = error
            yield row, result


def _language_model(
    model: Any, tokenizer: Any, layer: int | None, placement: dict[str, Any]
) -> "LanguageModel":
    from stanchion.audit.hallucination._language_model import LanguageModel
    from stanchion.common.lm.loading import load_model

    return LanguageModel(*load_model(model, tokenizer, **placement), layer)
