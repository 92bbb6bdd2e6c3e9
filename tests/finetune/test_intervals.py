"""How often the intervals hold the true score."""

import numpy as np
import pytest
from scipy.stats import binomtest

from rgc_lightning.training.intervals import accuracy_interval, r2_interval, share_interval


def average_precision(scores, truth):
    hits = truth[np.argsort(-scores)]
    return (hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean()


def r2(predicted, true):
    return 1 - np.square(predicted - true).mean() / true.var()


def labels(random, count):
    truth = random.random(count) < 0.3
    return 1.5 * truth + random.normal(size=count), truth


def numbers(random, count):
    true = random.normal(size=count)
    return true + random.normal(0, 0.5, count), true


@pytest.mark.parametrize("right", [0, 1, 17, 40])
def test_accuracy_has_wilsons_interval_and_copies_do_not_narrow_it(right):
    expected = pytest.approx(tuple(binomtest(right, 40).proportion_ci(method="wilson")))
    assert accuracy_interval(right / 40, range(40)) == expected
    assert accuracy_interval(right / 40, [*range(40)] * 3) == expected


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.parametrize(
    ("interval", "metric", "draw"), [(share_interval, average_precision, labels), (r2_interval, r2, numbers)]
)
def test_a_jackknife_interval_holds_the_true_score_95_times_in_100(interval, metric, draw, copies):
    random, groups = np.random.default_rng(0), np.arange(80).repeat(copies)
    true = metric(*draw(random, 200_000))

    def holds(outputs, targets):
        low, high = interval(lambda images: metric(outputs[groups[images]], targets[groups[images]]), groups)
        return low <= true <= high

    assert 0.92 <= np.mean([holds(*draw(random, 80)) for _ in range(400)]) <= 0.98


def test_a_perfect_score_is_not_certain_and_a_few_images_give_no_interval():
    low, high = share_interval(lambda images: 1.0, range(20))
    assert low < 0.9 < high == pytest.approx(1)
    assert share_interval(lambda images: 0.5, [0, 1, 2, 3] * 9) is None
