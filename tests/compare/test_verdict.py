import re

import numpy as np
import pytest
from scipy import stats

from rgc_lightning.compare.arms import Trial
from rgc_lightning.compare.measures import ACCURACY
from rgc_lightning.compare.results import ArmRuns, summarise
from rgc_lightning.compare.study import DEFAULT_SEEDS
from rgc_lightning.compare.verdict import judge
from rgc_lightning.training.intervals import jackknife

STUDIES = 400
ERROR = ACCURACY._replace(noun="error", sign=-1, is_share=False)


def arm(title, curves, scores=None, seconds=None):
    """Return an arm from its scores [seeds, validations], validated once a second unless `seconds` says otherwise."""
    seconds = np.indices(np.shape(curves))[1] + 1.0 if seconds is None else seconds
    points = {
        seed: [{"step": 10 * at, "time/seconds": seconds[seed, at], "val/acc": each} for at, each in enumerate(curve)]
        for seed, curve in enumerate(curves)
    }
    scores = [[]] * len(curves) if scores is None else np.asarray(scores, float).tolist()
    return ArmRuns(title.lower(), title, Trial(title, None, None), {}, points, scores)


def simulate(random, lead=0.0, pace=1.0, images=1000, seeds=DEFAULT_SEEDS, spread=0.01, lasting=1.0, keeps_scores=True):
    """Return the verdict on a simulated study, in which each arm keeps the best of three runs of its first seed.

    The arms disagree on 15% of images. For the share `lasting` of those, the same arm is right with every seed. Beyond
    that, a run's accuracy has the standard deviation `spread`. RGC has the `lead`, and learns `pace` times as fast.
    """
    is_disputed, difficulty = random.random(images) < 0.15, random.random(images)
    luck = np.where(random.random(images) < lasting, random.random(images), random.random((seeds, images)))
    rgc_wins = luck < 0.5 + lead / 0.3
    arms = []
    for title, wins, speed in (("RGC", rgc_wins, pace), ("RAND", ~rgc_wins, 1.0)):
        skill = 0.8 + random.normal(0, spread / 0.85, (seeds, 3))
        skill = np.append(skill[0].max(), skill[1:, 0])
        correct = np.where(is_disputed, wins, difficulty < skill[:, None])
        curves = correct.mean(1)[:, None] * (1 - 0.9 * np.exp(-speed * np.arange(11) / 2))
        curves[:, 1:-1] += random.normal(0, 0.005, (seeds, 9))
        curves[:, -1] = correct.mean(1)
        seconds = (np.arange(11) + 0.5) * random.lognormal(0, 0.05, (seeds, 1))
        arms.append(arm(title, curves, correct if keeps_scores else None, seconds))
    return judge(*arms, ACCURACY, images)


def claims_a_lead(verdict):
    return bool(re.search(r"ends [\d.]+ points (ahead|behind)", verdict.text))


def claims_a_speed(verdict):
    return "RGC reaches" in verdict.text


def share(claim, **study):
    random = np.random.default_rng(0)
    return np.mean([claim(simulate(random, **study)) for _ in range(STUDIES)])


@pytest.mark.parametrize(
    "study",
    [
        {},
        {"lasting": 0.0},
        {"spread": 0.0},
        {"spread": 0.04, "lasting": 0.5},
        {"images": 40},
        {"seeds": 3},
        {"keeps_scores": False},
    ],
    ids=str,
)
def test_equal_arms_are_told_apart_in_at_most_one_study_of_twenty(study):
    assert share(lambda verdict: claims_a_lead(verdict) or claims_a_speed(verdict), **study) <= 0.05


@pytest.mark.parametrize("lasting", [0.0, 1.0])
def test_the_two_verdicts_of_a_default_study_together_stay_within_that(lasting):
    one = share(lambda verdict: claims_a_lead(verdict) or claims_a_speed(verdict), lasting=lasting)
    assert (len(ACCURACY.arms) - 1) * one <= 0.05


@pytest.mark.parametrize("lasting", [0.0, 0.5, 1.0])
def test_a_lead_of_five_points_on_a_thousand_images_is_found(lasting):
    assert share(lambda verdict: claims_a_lead(verdict) and verdict.lead > 0, lead=0.05, lasting=lasting) >= 0.8


def test_the_interval_holds_the_true_lead():
    assert share(lambda verdict: verdict.lead_low < 0.05 < verdict.lead_high, lead=0.05, lasting=0.5) >= 0.96


def test_a_real_speed_up_is_found():
    assert share(lambda verdict: claims_a_speed(verdict) and verdict.speed_up > 2, lead=0.05, pace=4) >= 0.8


def test_the_seeds_and_images_that_it_asks_for_would_show_the_lead():
    random = np.random.default_rng(0)
    undecided = (simulate(random, lead=0.02) for _ in range(STUDIES))
    text = next(each.text for each in undecided if abs(each.lead - 0.02) < 0.001 and not claims_a_lead(each))
    assert text.startswith("The data cannot tell whether RGC or RAND ends better (lead from -")
    seeds, images = re.search(r"would take about (\d+) seeds and ([\d,]+) validation images", text).groups()
    assert 0.65 < share(claims_a_lead, lead=0.02, seeds=int(seeds), images=int(images.replace(",", ""))) < 0.99


def test_without_noise_from_the_images_it_is_a_paired_t_test():
    own, other = np.random.default_rng(0).normal([[0.8], [0.9]], 0.02, (2, 5))
    arms = [arm("X", np.column_stack([each + 1, each]), np.tile(each[:, None], 50)) for each in (own, other)]
    verdict = judge(*arms, ERROR, 50)
    assert (verdict.lead_low, verdict.lead_high) == pytest.approx(
        stats.ttest_rel(other, own).confidence_interval(0.975)
    )


def test_a_lower_score_is_better_if_the_measure_says_so():
    rand = arm("RAND", [[9, 7, 5, 4 + seed / 100] for seed in range(5)], np.zeros((5, 9)))
    rgc = arm("RGC", [[5, 3, 3, 3 - seed / 100] for seed in range(5)], np.zeros((5, 9)))
    assert summarise(rgc, rand, ERROR).steps_to_target == 10
    text = judge(rgc, rand, ERROR, 9).text
    assert text.startswith("RGC ends 1.04 ahead of RAND")
    assert "final error of the weaker arm 2.68 times as fast as RAND" in text
    assert re.fullmatch(r"RAND ends 1.04 behind RGC \(.*\). So it saves no time.", judge(rand, rgc, ERROR, 9).text)


@pytest.mark.parametrize(
    ("seeds", "images", "says"),
    [(1, 1000, "one seed"), (5, 10, "cannot tell whether"), (5, 1000, "ends level with RAND (lead from -0.2 to 0.2)")],
)
def test_arms_without_a_mistake_are_level_only_on_enough_runs_and_images(seeds, images, says):
    rgc, rand = (arm(title, [[0.5, 1.0]] * seeds, np.ones((seeds, images))) for title in ("RGC", "RAND"))
    assert says in judge(rgc, rand, ACCURACY, images).text


def test_two_runs_that_pass_the_goal_between_the_same_validations_are_not_ranked_by_time():
    seconds, scores = np.tile([0.01, 10], (5, 1)), np.ones((5, 1000))
    rand, rgc = arm("RAND", [[0.1, 0.7]] * 5, scores, seconds), arm("RGC", [[0.6, 0.8]] * 5, scores, seconds + 2)
    verdict = judge(rgc, rand, ACCURACY, 1000)
    assert verdict.speed_up == pytest.approx(10 / 7, abs=0.01)
    assert claims_a_lead(verdict)
    assert not claims_a_speed(verdict)


def test_the_jackknife_of_a_mean_gives_the_blocks_means():
    values = np.random.default_rng(0).random(50)
    assert jackknife(np.mean, values) == pytest.approx(values.reshape(5, 10).mean(0))
