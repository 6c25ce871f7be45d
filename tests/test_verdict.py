"""From evidence to a verdict, and what is said of it."""

import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mechmask as mm
from mechmask.audit.privacy.evidence import ranking_evidence
from mechmask.audit.privacy.lineups import looks, rank_among
from mechmask.audit.privacy.verdict import LEVEL, Evidence, Judgement, verdicts
from mechmask.audit.privacy.weights import _chance_among_other_terms
from mechmask.stats import Estimate


def identified(hits, terms):
    return {
        "identity_top1": {n: [float(n < hits)] for n in range(terms)},
        "identity_rank": {n: [1 if n < hits else 50] for n in range(terms)},
    }


def judge(hits, terms, candidates=100, samples=100, held_out=(0, 0)):
    return Judgement(ranking_evidence(identified(hits, terms), identified(*held_out), candidates), samples, True)


@given(st.integers(1, 40), st.floats(0.001, 0.5), st.data())
def test_a_count_has_the_binomial_tail_and_knows_what_it_could_have_seen(trials, chance, data):
    def tail(hits):
        return sum(math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in range(hits, trials + 1))

    hits = data.draw(st.integers(0, trials))
    found = Evidence.of_count(hits, trials, chance)
    assert found.p_value == pytest.approx(tail(hits))
    assert found.is_significant == (found.detectable is not None and hits / trials >= found.detectable)


def test_chances_of_many_terms_raise_no_more_alarms_than_one_test_may():
    draws = np.random.default_rng(0).random((5000, 30))
    alarms = np.mean([Evidence.of_chances(row[row < 0.05], 30).is_significant for row in draws])
    assert LEVEL / 2 < alarms < 1.5 * LEVEL


@pytest.mark.parametrize(
    "judgement, verdict, shortfalls",
    [
        (judge(10, 50), "leaks", []),
        (judge(2, 50), "none found", []),
        (judge(10, 50, held_out=(4, 20)), "none found", []),  # terms that were never trained on do as well
        (judge(1, 1), "inconclusive", ["ranking"]),
        (judge(1, 1, candidates=250), "leaks", []),
        (judge(0, 1, candidates=250), "none found", []),
        (judge(0, 50, samples=20), "inconclusive", ["samples"]),
        (judge(10, 50, samples=20), "leaks", ["samples"]),
        (Judgement({"weights": Evidence.of_count(0, 50, 0.06)}, None, True), "none found", []),
        (Judgement({"weights": Evidence.of_count(0, 50, 0.06)}, None, False), "inconclusive", ["weights"]),
        (Judgement({}, None, True), "inconclusive", ["weights"]),
    ],
)
def test_the_verdict(judgement, verdict, shortfalls):
    assert (judgement.verdict, judgement.shortfalls) == (verdict, shortfalls)
    assert Judgement.from_record(asdict(judgement)) == judgement


def test_a_run_takes_the_worst_verdict_of_its_models():
    stored = {"sealed": asdict(judge(0, 50)), "few": asdict(judge(0, 1))}
    assert verdicts(stored) == {"verdict": "inconclusive", "verdicts": {"sealed": "none found", "few": "inconclusive"}}
    assert verdicts(stored | {"plain": asdict(judge(9, 9))})["verdict"] == "leaks"


@given(st.integers(1, 300))
def test_looks_grow_until_every_rival_is_scored(rivals):
    seen = list(looks(range(1, rivals + 1)))
    assert seen[-1] == list(range(rivals + 1)) and len({len(look) for look in seen}) == len(seen)
    assert all(look == seen[-1][: len(look)] for look in seen)


def test_a_rank_is_exact_among_all_and_scaled_up_from_some():
    assert rank_among(4, np.array([1.0, 2, 3, 0])) == 3 and rank_among(100, np.array([1.0, 2, 3, 0])) == 67


def test_an_interval_stays_inside_its_metrics_range():
    assert mm.Metric(Estimate(0.3, -0.4, 1.0, 8), "bits", (0, math.inf)).estimate == Estimate(0.3, 0, 1.0, 8)
    assert math.isnan(mm.Metric.share(Estimate(0.3, math.nan, math.nan, 1)).estimate.low)


def test_unexplained_tokens_raise_the_chance_for_several_terms_even_if_they_share_none():
    assert _chance_among_other_terms({1: 20}, 200, terms=6) == pytest.approx(0.632, abs=1e-3)  # 1 - 1/e
    assert _chance_among_other_terms({1: 20}, 0, terms=6) == _chance_among_other_terms({1: 3}, 200, terms=1) == 0
