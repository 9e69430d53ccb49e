"""A proxy's command in a process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager

import openai
import requests
from prometheus_client.parser import text_string_to_metric_families

KEY = "sk-test-secret"


class Proxy:
    def __init__(self, name, upstream, *options):
        command = [sys.executable, "-m", "stanchion.cli", *name.split(), "--port", "0"]
        command += ["--upstream", upstream, *map(str, options)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.greeting = self.process.stdout.readline()
        self.url = self.greeting.split()[-1]
        self.client = openai.OpenAI(base_url=self.url, api_key=KEY, max_retries=0, timeout=120)

    def ask(self, prompt, **options):
        return self.client.completions.create(model="m", prompt=prompt, **options)

    def get(self, route):
        return requests.get(self.url.removesuffix("/v1") + route, timeout=10)

    def wait_for(self, **expected):
        deadline = time.monotonic() + 20
        while not expected.items() <= (health := self.get("/health").json()).items():
            assert time.monotonic() < deadline, health
            time.sleep(0.01)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"stanchion_{name}", labels))

    def stop(self):
        """What it printed."""
        self.process.terminate()
        return self.process.communicate(timeout=30)[0]


@contextmanager
def starter(name):
    started = []

    def start(*arguments):
        started.append(Proxy(name, *arguments))
        return started[-1]

    try:
        yield start
    finally:
        for proxy in started:
            proxy.process.kill()
            proxy.process.wait()
            proxy.process.stdout.close()
