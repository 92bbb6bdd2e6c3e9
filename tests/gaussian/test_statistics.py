import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from rgc_lightning import ClassStatistics
from rgc_lightning.gaussian import FeatureSummary, Rows
from tests.toys import CLASSES, FEATURES, blobs


def statistics_of(features, labels):
    return ClassStatistics(FEATURES, CLASSES).update(features, labels)


def assert_same(left, right):
    assert torch.equal(left.counts.cpu(), right.counts.cpu())
    torch.testing.assert_close(left.means.cpu(), right.means.cpu(), rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(left.covariance.cpu(), right.covariance.cpu(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("width", [FEATURES, 600])
def test_matches_scikit_learn_on_unequal_classes(width):
    features, labels = blobs(103, width)
    labels[:30] = 0
    oracle = LinearDiscriminantAnalysis(solver="lsqr").fit(features.double(), labels)
    statistics = ClassStatistics(width, CLASSES).update(features, labels)
    assert statistics.counts.tolist() == np.bincount(labels).tolist()
    np.testing.assert_allclose(statistics.means, oracle.means_, atol=1e-12)
    np.testing.assert_allclose(statistics.covariance, oracle.covariance_, atol=1e-12)


@given(st.permutations(range(40)), st.lists(st.integers(0, 40), max_size=6), st.lists(st.booleans(), min_size=7))
def test_batching_order_and_merging_do_not_matter(order, cuts, to_other):
    features, labels = blobs(40)
    parts = ClassStatistics(FEATURES, CLASSES), ClassStatistics(FEATURES, CLASSES)
    for batch, side in zip(torch.tensor(order).tensor_split(sorted(cuts)), to_other, strict=False):
        parts[side].update(features[batch], labels[batch])
    other_covariance = parts[1].covariance
    assert_same(parts[0].merge(parts[1]), statistics_of(features, labels))
    assert torch.equal(parts[1].covariance, other_covariance)


def test_a_large_offset_and_far_apart_classes_cost_no_precision():
    noise, labels = blobs(distance=0)
    features = noise.double() * 1e-2 + 1e7 * (1 + labels[:, None])
    statistics = ClassStatistics(FEATURES, CLASSES)
    for rows, row_labels in zip(features.split(7), labels.split(7), strict=True):
        statistics.merge(statistics_of(rows, row_labels))
    expected = 1e-4 * statistics_of(noise, labels).covariance
    torch.testing.assert_close(statistics_of(features, labels).covariance, expected, rtol=0, atol=1e-10)
    torch.testing.assert_close(statistics.covariance, expected, rtol=0, atol=1e-10)


def test_autocast_and_gradients_do_not_reach_the_state():
    features, labels = blobs()
    with torch.autocast("cpu"):
        statistics = statistics_of(features.clone().requires_grad_(), labels)
    assert_same(statistics, statistics_of(features, labels))


def test_masked_rows_are_left_out_even_when_bad():
    features, labels = blobs()
    mask = torch.arange(len(labels)) % 3 > 0
    spoiled = ClassStatistics(FEATURES, CLASSES)
    spoiled.update(features.where(mask[:, None], torch.nan), labels.where(mask, -100), mask)
    assert_same(spoiled, statistics_of(features[mask], labels[mask]))


@pytest.mark.parametrize(
    ("features", "labels", "cause"),
    [
        (torch.full((1, FEATURES), torch.nan), torch.tensor([0]), "NaN or infinite"),
        (torch.full((1, FEATURES), torch.inf), torch.tensor([0]), "NaN or infinite"),
        (torch.zeros(1, FEATURES), torch.tensor([CLASSES]), "out of range"),
        (torch.zeros(1, FEATURES), torch.tensor([-1]), "out of range"),
        (torch.zeros(1, FEATURES), torch.tensor([0.5]), "regression"),
        (torch.zeros(1, 3), torch.tensor([0]), "shape"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(features, labels, cause):
    statistics = statistics_of(*blobs())
    with pytest.raises(ValueError, match=cause):
        statistics.update(features, labels)
    assert_same(statistics, statistics_of(*blobs()))


def test_too_wide_a_head_is_refused_with_the_limit():
    with pytest.raises(ValueError, match="16,384"):
        ClassStatistics(200_000, 10)


def test_an_update_reads_no_value_back_from_the_device():
    # Meta tensors have no values, so any wait for one raises.
    summary = FeatureSummary(FEATURES, CLASSES, 64, "meta")
    summary.update(Rows(*(part.to("meta") for part in (*blobs(5000), torch.ones(5000), torch.arange(5000)))))
    assert summary.statistics.device.type == "meta"


def test_the_sample_is_bounded_and_spans_a_sorted_stream():
    summary = FeatureSummary(1, 10, capacity=200)
    for rows in torch.arange(20_000).split(64):
        summary.update(Rows(rows[:, None].float(), rows // 2000, torch.ones(len(rows)), rows))
    summary.finish()
    assert len(summary.sample.targets) == 200
    assert summary.sample.targets.bincount().min() >= 18
    assert torch.equal(summary.sample.features[:, 0].long() // 2000, summary.sample.targets)
