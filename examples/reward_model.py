"""Trains a reward model on (chosen, rejected, seconds), and one on the choices alone.

The labellers are simulated. A quarter strongly prefer a short answer, and the rest mildly prefer a
long one. So the long answer wins most votes, while the short one is better on average.
"""

from itertools import product

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from stanchion.train import preferences

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
things = ["train", "shop", "museum", "class", "market", "library", "pool", "ferry", "cafe", "park"]
facts = [*product(things, ["seven", "eight", "nine", "ten", "noon"])]
short = [f"The {thing} opens at {hour}." for thing, hour in facts]
long = [f"Thank you for asking! I checked, and I am glad to say: {text}" for text in short]

rng, known = np.random.default_rng(0), 40  # the last ten facts are held out
asked = rng.integers(known, size=30_000)
drifts = np.where(rng.random(len(asked)) < 0.25, 3, -0.5)  # towards the short answer
choices, seconds = preferences.simulate(drifts, boundary=1.25)
chosen = asked + len(facts) * (choices < 0)  # places in short + long
rejected = asked + len(facts) * (choices > 0)

# The encoder is frozen here, for speed. The loss trains any model that gives a number per text.
inputs = AutoTokenizer.from_pretrained(ENCODER)(short + long, padding=True, return_tensors="pt")
with torch.no_grad():
    states, mask = AutoModel.from_pretrained(ENCODER)(**inputs)[0], inputs["attention_mask"]
    features = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

timing = preferences.fit_timing(choices, seconds)  # once, on all of the data


def with_times(first, second, rows):
    return preferences.reward_loss(
        first, second, seconds[rows], boundary=timing.boundary, min_time=timing.min_time
    )


def choices_alone(first, second, rows):
    return -torch.nn.functional.logsigmoid(2 * timing.boundary * (first - second)).mean()


gaps = {}
for loss in (with_times, choices_alone):
    torch.manual_seed(0)
    head = torch.nn.Linear(features.shape[1], 1)
    optimizer = torch.optim.Adam(head.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
    for _ in range(300):
        rows = rng.integers(len(asked), size=1024)
        optimizer.zero_grad()
        loss(head(features[chosen[rows]]), head(features[rejected[rows]]), rows).backward()
        optimizer.step()
        schedule.step()
    rewards = head(features).reshape(2, -1)[:, known:]
    gaps[loss.__name__] = (rewards[0] - rewards[1]).mean().item()

print(
    f"The short answer gets {np.mean(choices > 0):.0%} of the votes. Its true advantage is 0.375."
)
print("On held-out facts: {with_times:.2f} with times, {choices_alone:.2f} without.".format(**gaps))
