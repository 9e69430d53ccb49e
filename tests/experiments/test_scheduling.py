from stanchion.experiments.scheduling import _workload
from stanchion.experiments.scheduling._claims import judge_claims


def test_the_history_never_holds_a_prompt_that_is_served():
    pool = _workload.make_up()
    history, served = pool.halves(0)
    assert sorted([*history, *served]) == [*range(300)]
    predictor = pool.predictor(history[:5], by_meaning=True)
    predictor.learn(pool.embeddings[served[0]], 7)
    assert predictor.predict().tolist() == sorted(pool.outputs[history[:5]])


def test_the_quick_run_writes_verdicts_that_follow_its_measurements(quick_run):
    measured = quick_run("scheduling")
    assert measured["engine"]["equal_answers"] == len(measured["engine"]["output_tokens"])
    measured["settings"]["mixed"]["p99_ttlt"]["sagesched"] = 0
    for gain, verdict in [(0.28, "does not hold"), (0.29, "holds")]:
        measured["settings"]["mixed"]["gain"]["sagesched"]["value"] = gain
        assert judge_claims(measured)[4].verdict == verdict
