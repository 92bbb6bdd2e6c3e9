"""Judge held-out logits: the factor on them that minimises cross-entropy, and their Brier score."""

from torch import Tensor

# In units of the logits' spread. The floor keeps the classifier's ranking when held-out rows show no signal.
_SMALLEST, _LARGEST = 0.05, 1e3


def fit_scale(logits: Tensor, labels: Tensor, log_priors: Tensor, smoothing: float) -> float:
    """Return the scale s that minimises the cross-entropy of s * `logits` [R, K] + `log_priors` [K].

    Label `smoothing` above zero bounds the scale on separable rows. The loss is convex in s, so Newton's method inside
    a shrinking bracket finds it.
    """
    logits = logits - logits.mean(1, keepdim=True)
    # The median, because one outlying row would set a mean.
    spread = float(logits.square().mean(1).sqrt().median())
    if spread < 1e-9:
        return 1.0
    logits = logits / spread
    target = (1 - smoothing) * float(logits.gather(1, labels[:, None]).mean())

    scale, low, high = 1.0, _SMALLEST, _LARGEST
    for _ in range(60):
        weighted = (scale * logits + log_priors).softmax(1).mul_(logits)
        expected = weighted.sum(1)
        slope = float(expected.mean()) - target
        curvature = float((weighted.mul_(logits).sum(1) - expected.square()).mean())
        low, high = (low, scale) if slope > 0 else (scale, high)
        previous, scale = scale, scale - slope / max(curvature, 1e-12)
        if not low <= scale <= high:
            scale = (low * high) ** 0.5
        if abs(scale - previous) < 1e-4 * scale:
            break
    return scale / spread


def predictive_scale(logits: Tensor, labels: Tensor, log_priors: Tensor) -> float:
    """Return the scale that calibrates `logits`. One pseudo-error, as in Platt scaling, keeps it bounded."""
    return fit_scale(logits, labels, log_priors, 1 / (len(labels) + 2))


def brier_scores(logits: Tensor, labels: Tensor, log_priors: Tensor) -> Tensor:
    """Return each row's squared error in probability, less 1, with `logits` at their predictive scale.

    It is the criterion for regularisation: accuracy is too noisy to choose by, and cross-entropy gives up accuracy to
    soften a few confident mistakes.
    """
    chances = (predictive_scale(logits, labels, log_priors) * logits + log_priors).softmax(1)
    return chances.square().sum(1) - 2 * chances.gather(1, labels[:, None])[:, 0]
