import tracemalloc
from dataclasses import replace
from pathlib import Path

import krippendorff
import numpy as np
import pytest

from stanchion.audit import risk_reward
from stanchion.audit import risk_reward as rr

WEB = "15-1254.00"
TASKS = [rr.Task(WEB, str(k), f"Task {k}.", "Web", w, k < 2) for k, w in enumerate([4.5, 3.5, 2])]


def rated(tasks, rewards, risks, rater="A", kind="human"):
    return [
        rr.Rating(
            occupation=t.occupation,
            task_id=t.task_id,
            rater=rater,
            rater_kind=kind,
            reward=g,
            risk=r,
        )
        for t, g, r in zip(tasks, rewards, risks, strict=True)
    ]


def one_task_each(count):
    return [rr.Task(f"15-12{k:02}.00", str(k), "Code.") for k in range(count)]


RATINGS = rated(TASKS, [4, 5, 2], [3, 4, 1])


def test_worked_example():
    frontier = rr.analyze(TASKS, RATINGS).panels["human"]
    (web,) = frontier.occupations
    assert (web.reward, web.risk, web.net) == pytest.approx((3.95, 2.95, 1))
    assert web.riskiest_task == "Task 1."
    assert frontier.sweet_spot.task_shares[0] == pytest.approx(1 / 3)
    assert np.isnan(frontier.jaggedness.value)


def test_weights():
    def reward(tasks, **options):
        return rr.analyze(tasks, RATINGS, **options).panels["human"].occupations[0].reward

    assert reward(TASKS, weighting="type") == 4
    assert reward([*TASKS[:2], replace(TASKS[2], importance=None)]) == pytest.approx(43.5 / 12)
    assert reward([replace(task, importance=None) for task in TASKS]) == pytest.approx(11 / 3)


def test_people_and_models_stay_apart_and_a_failure_is_missing():
    models = rated(TASKS, [1, None, 1], [5, 5, 5], "M", "model")
    found = rr.analyze(TASKS, RATINGS + models + rated(TASKS, [3, 5, 2], [2, 4, 1], "B"))
    assert [task.reward for task in found.panels["human"].tasks] == [3.5, 5, 2]
    assert (len(found.panels["model"].tasks), found.raters["M"].unscored) == (2, 1)
    assert found.panels["human"].sweet_spot.task_shares == pytest.approx((1 / 3, 1 / 3, 0))
    assert (
        found.agreement["between"]["reward"].tasks,
        found.agreement["human"]["risk"].within_one,
    ) == (2, 1)
    assert len(found.plot().axes) == 4


@pytest.mark.parametrize("seed", range(5))
def test_pareto_set_and_jaggedness(seed):
    rewards, risks = np.random.default_rng(seed).integers(1, 6, (2, 12)).tolist()
    tasks, points = one_task_each(12), list(zip(rewards, risks, strict=True))
    frontier = rr.analyze(tasks, rated(tasks, rewards, risks), resamples=0).panels["human"]
    best = {p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)}
    assert all(o.is_pareto == ((o.reward, o.risk) in best) for o in frontier.occupations)
    assert frontier.jaggedness.value == pytest.approx(np.std(risks) / np.std(rewards))


def test_the_interval_spans_the_raters():
    tasks = one_task_each(2)
    ratings = rated(tasks, [1, 2], [1, 2]) + rated(tasks, [1, 2], [1, 5], "B")
    assert [*vars(rr.analyze(tasks, ratings).panels["human"].jaggedness).values()] == [2.5, 1, 4]


@pytest.mark.parametrize(
    ("level", "alpha"), [("ordinal", 0.9193), ("interval", 0.9073), ("nominal", 0.5789)]
)
def test_alpha(level, alpha):
    rows = [[1, 2, 3, 4, 5, 3], [1, 2, 4, 4, 5, None], [2, 2, 3, 5, 5, 3]]
    assert rr.agreement(rows, level=level).alpha == pytest.approx(alpha, abs=5e-5)
    table = np.random.default_rng(0).choice([1, 2, 4, 5, np.nan, np.nan], (4, 80))
    expected = krippendorff.alpha(table, level_of_measurement=level)
    assert rr.agreement(table, level=level).alpha == pytest.approx(expected)
    assert np.isnan(rr.agreement([[3, 3], [3, 3]], level=level).alpha)


def test_usage_is_split_bridged_and_counted():
    tasks = [TASKS[0], replace(TASKS[1], text="Task 0."), replace(TASKS[2], text="Reworded.")]
    index = [
        {"task_name": n, "pct": p} for n, p in ((" task 0. ", 30), ("task 2.", 10), ("none", 60))
    ]
    assert rr.join_usage(tasks, index).matched == pytest.approx(0.3)
    usage = rr.join_usage(tasks, index, wording=TASKS)
    assert [*usage.by_task.values(), usage.unmatched] == pytest.approx([0.15, 0.15, 0.1, 0.6])
    frontier = rr.analyze(tasks, RATINGS, usage=usage).panels["human"]
    assert frontier.sweet_spot.usage_shares[0] == pytest.approx(0.375)


def test_bad_ratings():
    with pytest.raises(ValueError, match="twice"):
        rr.analyze(TASKS, RATINGS * 2)
    with pytest.raises(ValueError, match="from 1 to 5, got 6"):
        replace(RATINGS[0], reward=6)
    with pytest.raises(ValueError, match="largest of its parts"):
        replace(RATINGS[0], risk_societal=5)
    with pytest.warns(UserWarning, match="1 ratings are of other tasks"):
        rr.analyze(TASKS[:2], RATINGS)


def test_raters_are_asked_under_the_rubric():
    def rater(messages):
        text = messages[0]["content"]
        if "Task 1." in text and "society" in text:
            return "It depends."
        return "4: quick" if "save" in text else "3" if "organisations" in text else "1"

    first, second, _ = rr.rate(TASKS, {"R": rater})
    assert (first.reward, first.risk, first.rater_kind, first.rationale) == (
        4,
        3,
        "model",
        "reward: quick",
    )
    assert (second.reward, second.risk) == (4, None)


def test_a_real_small_model_rates(smollm):
    (rating,) = rr.rate(TASKS[:1], {"small": smollm}, max_tokens=5)
    assert rating.risk in range(1, 6)


def test_a_selection_leaves_others_their_part_of_a_shared_text():
    tasks = [rr.Task(code, "1", "Write reports.") for code in (WEB, "11-1011.00")]
    found = rr.join_usage(tasks[:1], [{"task_name": "write reports.", "pct": 10}], among=tasks)
    assert found.by_task == {(WEB, "1"): 0.05}


@pytest.mark.parametrize("name", ["ratings_v1.jsonl", "ratings_v1.csv"])
def test_version_1_opens(name):
    (found,) = rr.read_ratings(Path(__file__).parents[2] / "fixtures" / name)
    assert (found.occupation, found.reward, found.risk, found.rationale) == (
        WEB,
        4,
        3,
        "reward: quick",
    )


def test_the_interval_holds_the_estimate_when_tasks_are_noisy():
    rng = np.random.default_rng(0)
    tasks = [rr.Task(f"15-12{k // 20:02}.00", str(k), "Code.") for k in range(600)]
    means = rng.normal(3, [[0.05], [0.7]], (2, 30)).repeat(20, 1)
    rewards, risks = rng.normal(means, 0.8).round().clip(1, 5).astype(int).tolist()
    found = (
        rr.analyze(tasks, rated(tasks, rewards, risks), resamples=200).panels["human"].jaggedness
    )
    assert 2 < found.low < found.value * 0.9 < found.value * 1.1 < found.high


def test_memory_follows_the_ratings_and_not_raters_times_tasks():
    def peak(count):
        tasks = [rr.Task(f"15-{k // 20:04}.00", str(k), "Code.") for k in range(20 * count)]
        parts = [tasks[20 * k : 20 * k + 20] for k in range(count)]
        ratings = [r for k, own in enumerate(parts) for r in rated(own, [3] * 20, [2] * 20, str(k))]
        tracemalloc.start()
        try:
            rr.analyze(tasks, ratings, resamples=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 15 * peak(20)


def test_written_ratings_are_read_back(tmp_path):
    risks = {"risk_individual": 1, "risk_organizational": 4, "risk_societal": 2}
    who = {"occupation": "15-1254.00", "task_id": "1", "rater": "=R", "rater_kind": "human"}
    ratings = [risk_reward.Rating(**who, **risks, reward=3)]
    risk_reward.write_ratings(ratings, tmp_path / "ratings.csv")
    assert risk_reward.read_ratings(tmp_path / "ratings.csv") == ratings
