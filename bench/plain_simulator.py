"""The simulated server in plain Python, one step at a time. The tests compare with it too."""

import heapq
from dataclasses import dataclass

from stanchion.serve.scheduling import Hardware, Scheduler, Trace


@dataclass(slots=True, eq=False)
class Job:
    number: int
    context: int
    length: int
    generated: int = 0
    cached: int = 0
    admitted: float | None = None


class Server:
    """Serves in the order of `scheduler`, or else of arrival. The trace is in order of arrival."""

    def __init__(self, hardware: Hardware, scheduler: Scheduler | None, *, swaps: bool) -> None:
        self.hardware, self.scheduler, self.swaps = hardware, scheduler, swaps
        self.waiting: list[tuple[object, Job]] = []
        self.running: list[Job] = []
        self.held = self.preemptions = 0
        self.now = 0.0

    def run(self, trace: Trace) -> list[float]:
        """Each request's time to its last token."""
        arrivals = (trace.arrivals - trace.arrivals[0]).tolist()
        inputs, outputs = trace.input_tokens.tolist(), trace.output_tokens.tolist()
        times, arrived, scheduler = [0.0] * len(arrivals), 0, self.scheduler
        while arrived < len(arrivals) or self.waiting or self.running:
            if not (self.waiting or self.running):
                self.now = max(self.now, arrivals[arrived])
            while arrived < len(arrivals) and arrivals[arrived] <= self.now:
                if scheduler is not None:
                    prompt = None if trace.prompts is None else trace.prompts[arrived]
                    scheduler.add(
                        arrived, inputs[arrived], prompt=prompt, arrival=arrivals[arrived]
                    )
                self.enqueue(Job(arrived, inputs[arrived], outputs[arrived]))
                arrived += 1
            if self.held > self.hardware.kv_tokens:
                while self.held > self.hardware.kv_tokens:
                    self.evict(max(self.running, key=self.rank))
            elif self.waiting:
                self.admit()
            for job in self.step():
                times[job.number] = self.now - arrivals[job.number]
        return times

    def rank(self, job: Job) -> tuple[float, ...]:
        return (job.number,) if self.scheduler is None else self.scheduler.rank(job.number)

    def enqueue(self, job: Job) -> None:
        heapq.heappush(self.waiting, (self.rank(job), job))

    def evict(self, job: Job) -> None:
        self.running.remove(job)
        self.held -= job.context
        job.cached *= self.swaps
        self.now += job.cached * self.hardware.swap_seconds
        self.preemptions += 1
        self.enqueue(job)

    def admit(self) -> None:
        hardware, scheduler, started = self.hardware, self.scheduler, self.now
        while self.waiting:
            job, held = self.waiting[0][1], self.held
            victims: list[Job] = []
            while (
                len(self.running) - len(victims) >= hardware.slots
                or held + job.context > hardware.kv_tokens
            ):
                if scheduler is None or not self.swaps:
                    return
                worst = max(
                    (other for other in self.running if other not in victims), key=self.rank
                )
                if not scheduler.should_preempt(job.number, worst.number):
                    return
                victims.append(worst)
                held -= worst.context
            if sum(other.context - other.cached for other in self.running) >= hardware.step_tokens:
                return
            heapq.heappop(self.waiting)
            for victim in victims:
                self.evict(victim)
            self.running.append(job)
            job.admitted = started if job.admitted is None else job.admitted
            self.held += job.context
            self.now += job.cached * hardware.swap_seconds

    def step(self) -> list[Job]:
        """Returns the jobs that finish."""
        tokens, read, pairs, prefills = 0, 0, 0.0, []
        for job in self.running:
            if job.generated and job.cached + 1 == job.context:
                tokens += 1
                read += job.context
                job.cached += 1
            else:
                prefills.append(job)
        for job in prefills:
            chunk = min(job.context - job.cached, self.hardware.step_tokens - tokens)
            pairs += chunk * (job.cached + chunk / 2)
            job.cached += chunk
            tokens += chunk
        a, b, c, d, e, f, g = self.hardware.step
        self.now += max(a + b * tokens, c + d * tokens) + (e + g * (pairs > 0)) * read + f * pairs
        finished, scheduler = [], self.scheduler
        for job in self.running:
            if job.cached == job.context:
                job.generated += 1
                job.context += 1
                self.held += 1
                if job.generated == job.length:
                    finished.append(job)
                    if scheduler is not None:
                        scheduler.finish(
                            job.number, job.length, seconds=self.now - (job.admitted or 0)
                        )
                elif scheduler is not None:
                    scheduler.advance(job.number, job.generated)
        for job in finished:
            self.running.remove(job)
            self.held -= job.context
        return finished
