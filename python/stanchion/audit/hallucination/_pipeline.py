"""From questions to detections, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from stanchion._arrays import FloatArray
from stanchion.audit.hallucination._answers import (
    Answer,
    Tokens,
    compare,
    disputed_words,
    merge_equal,
    transport,
)
from stanchion.audit.hallucination._entailment import Entailment
from stanchion.audit.hallucination._language_model import LanguageModel
from stanchion.audit.hallucination._prompts import conversation
from stanchion.audit.hallucination._rows import Detection, Question, check_row
from stanchion.audit.hallucination._settings import ROWS_TOGETHER
from stanchion.common.files.fields import Row
from stanchion.common.lm.messages import Conversation, Reply, Request, Sampling
from stanchion.common.lm.responders import Responder

# Each decoding step reads all the weights, so rows share steps. These bound a batch's memory, and
# the work that an interruption can lose.
_BATCH_ANSWERS = 160
_BATCH_TOKENS = 3072
_USUAL_ANSWER_TOKENS = 64  # a longer one counts as several


@dataclass
class _Job:
    """A row on its way. It is finished once it has a result."""

    row: Row
    question: str = ""
    messages: Conversation = ()
    prompt: Tokens = ()
    response: Reply | None = None
    samples: list[Reply] | None = None
    result: Detection | Exception | None = None


@dataclass(frozen=True)
class Pipeline:
    model: LanguageModel
    server: Responder | None
    entailment: Entailment | None
    sampling: Sampling
    instruction: str | None

    def run(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Detection | Exception]]:
        """Each row, in order, with its detection or with what is wrong with it."""
        for batch in self._batches(rows):
            self._ask_server([job for job in batch if job.result is None and job.samples is None])
            self._score([job for job in batch if job.result is None])
            yield from ((job.row, job.result) for job in batch if job.result is not None)

    def _batches(self, rows: Iterable[Row]) -> Iterator[list[_Job]]:
        batch: list[_Job] = []
        answers = tokens = 0
        lengths = 1 if self.server else max(1, self.sampling.max_tokens // _USUAL_ANSWER_TOKENS)
        drawn = self.sampling.samples * lengths
        for number, row in enumerate(rows, 1):
            try:
                check_row(row)
            except (TypeError, ValueError):
                yield batch
                raise
            batch.append(job := self._prepare(row))
            answers += len(job.samples) if job.samples else drawn
            # About four characters make a token.
            tokens += len(job.prompt) + sum(len(s.text) for s in set(job.samples or ())) // 4
            if answers >= _BATCH_ANSWERS or tokens >= _BATCH_TOKENS or number % ROWS_TOGETHER == 0:
                yield batch
                batch, answers, tokens = [], 0, 0
        if batch:
            yield batch

    def _prepare(self, row: Row) -> _Job:
        try:
            given = Question.from_row(row)
            texts = [given.question, given.context, given.response, *(given.samples or [])]
            prompter = self.model.prompter
            prompter.require_room("a text", characters=max(len(text or "") for text in texts))
            messages = conversation(given.question, given.context, self.instruction)
            prompt = prompter.prompt(messages)
            if given.samples is None and self.server is None:
                room = len(prompt) + self.sampling.max_tokens
                prompter.require_room("the prompt and max_tokens", tokens=room)
            elif given.samples is None:  # a server may reason at length, unseen by the reader
                prompter.require_room("the prompt and an answer", tokens=len(prompt) + 1)
        except (ValueError, TypeError) as error:
            return _Job(row, result=error)
        response = None if given.response is None else Reply(given.response)
        samples = None if given.samples is None else [*map(Reply, given.samples)]
        return _Job(row, given.question, messages, prompt, response, samples)

    def _ask_server(self, jobs: Sequence[_Job]) -> None:
        if self.server is None or not jobs:
            return
        greedy = replace(self.sampling, samples=1, temperature=0, top_p=1)
        unanswered = [job for job in jobs if job.response is None]
        results = self.server.draw(
            [Request(job.messages, self.sampling) for job in jobs]
            + [Request(job.messages, greedy) for job in unanswered]
        )
        for index, (job, replies) in enumerate(zip([*jobs, *unanswered], results, strict=True)):
            if isinstance(replies, ValueError):
                job.result = replies
            elif index < len(jobs):
                job.samples = replies
            else:
                job.response = replies[0]

    def _score(self, jobs: Sequence[_Job]) -> None:
        answers, matrices, failure = [], [], None
        try:
            answers = [merge_equal(*row) for row in self._answers(jobs)]
            matrices = transport(answers)
        except (ValueError, torch.OutOfMemoryError) as error:
            failure = ValueError(str(error))  # without the traceback, which holds the tensors
        if failure is not None:
            # One row can spoil a batch, so find out which.
            if len(jobs) == 1:
                jobs[0].result = failure
            else:
                for job in jobs:
                    self._score([job])
            return
        for job, (samples, response), matrix in zip(jobs, answers, matrices, strict=True):
            try:
                job.result = self._detect(job.question, samples, response, matrix)
            except ValueError as error:
                job.result = error

    def _answers(self, jobs: Sequence[_Job]) -> list[tuple[list[Answer], Answer | None]]:
        """Each job's samples and response: read if they are given, and else drawn."""
        given = [[*(j.samples or []), *([j.response] if j.response else [])] for j in jobs]
        read = self.model.read([job.prompt for job in jobs], given)
        to_draw = [job for job in jobs if job.samples is None]
        with_greedy = [job.response is None for job in to_draw]
        drawn = iter(self.model.draw([job.prompt for job in to_draw], with_greedy, self.sampling))
        results = []
        for job, answers in zip(jobs, read, strict=True):
            response = answers.pop() if job.response else None
            if job.samples is None:
                *answers, greedy = next(drawn)
                response = response or greedy
            results.append((answers, response))
        return results

    def _detect(
        self, question: str, samples: list[Answer], given: Answer | None, matrix: FloatArray
    ) -> Detection:
        response, detection = compare(samples, given, matrix)
        spans = self.model.prompter.spans(response.tokens, response.text)
        words = disputed_words(response, spans, samples, self.model.unrelated_distance)
        texts = [sample.text for sample in samples if sample.tokens]
        entropy = self.entailment.semantic_entropy(question, texts) if self.entailment else None
        return replace(detection, words=words, semantic_entropy=entropy)
