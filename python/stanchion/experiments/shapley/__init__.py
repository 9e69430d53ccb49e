"""The amortiser against shap on credit records, and the released analyst study, refitted."""

from dataclasses import asdict
from functools import partial
from typing import Any

from stanchion.audit import shapley
from stanchion.common.progress import track
from stanchion.experiments._outcome import Outcome, Setup
from stanchion.experiments.shapley._credit import Credit
from stanchion.experiments.shapley._proxies import proxy_correlations
from stanchion.experiments.shapley._report import draw_figure, judge_claims


def run(setup: Setup) -> Outcome:

    credit = Credit(setup)
    seeds = range(1 if setup.quick else 3)
    variants = shapley.VARIANTS[:2] if setup.quick else shapley.VARIANTS
    found: dict[str, Any] = {
        "amortiser": [
            setup.kept(f"amortiser {seed}", partial(credit.against_tree_shap, seed))
            for seed in track(seeds, "amortisers", unit="seed", progress=True)
        ],
        "estimators": setup.kept("estimators", credit.estimators),
        "variants": {
            name: setup.kept(f"variant {name}", partial(credit.variant, name))
            for name in track(variants, "variants", unit="fit", progress=True)
        },
    }
    if not setup.quick:
        reviews = setup.find("analyst_reviews")
        found["study"] = setup.kept("study", lambda: asdict(shapley.analyze_reviews(reviews)))
        found["proxies"] = proxy_correlations(reviews, setup.find("analyst_proxy_metrics"))
    return Outcome(judge_claims(found), found, draw_figure(found))
