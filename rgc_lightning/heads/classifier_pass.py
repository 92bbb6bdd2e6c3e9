"""The feature pass of a classifier: one row a sample, labelled by what the loss asks of it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from rgc_lightning.capture.errors import HeadInitError
from rgc_lightning.capture.ranks import Ranks
from rgc_lightning.gaussian import FeatureSummary, LinearHead, Solution, fit_head
from rgc_lightning.heads.audit import LabelAudit
from rgc_lightning.heads.feature_pass import FeaturePass
from rgc_lightning.heads.find import find_heads
from rgc_lightning.heads.labels import class_indices, find_labels, is_one_against_rest, read_pull
from rgc_lightning.heads.layers import Layer, classes_of, is_auxiliary, layers_of, outputs_of
from rgc_lightning.heads.loaders import Batches
from rgc_lightning.heads.options import Options
from rgc_lightning.heads.report import HeadReport
from rgc_lightning.heads.trace import Batch, Runner, Trace, trace_to_layers, trace_to_loss
from rgc_lightning.heads.trained import is_trained


class ClassifierPass(FeaturePass[FeatureSummary]):
    def __init__(
        self, model: nn.Module, batches: Batches, runners: Sequence[Runner], options: Options, ranks: Ranks
    ) -> None:
        super().__init__(model, batches, runners, options, ranks)
        self.summaries = {name: self._new_summary(layer) for name, layer in self.heads.items()}
        self._audit = LabelAudit(*next(iter(self.heads.items())))
        self._gain, self._one_against_rest = 1.0, False

    @override
    def describe(self, uses_batch_statistics: bool) -> HeadReport:
        self._audit.all_reduce(self._ranks)
        name, head = next(iter(self.heads.items()))
        counts = self.summaries[name].statistics.counts
        notes = [self.runner.note] if self.runner.note else []
        notes += self._audit.conclude(counts, uses_batch_statistics)
        unsolved = [
            f"`{name}`"
            for name, layer in layers_of(self._model).items()
            if is_auxiliary(name) and outputs_of(layer) == outputs_of(head) and name not in self.heads
        ]
        if unsolved:
            notes.append(f"Auxiliary heads keep their weights: {', '.join(unsolved)}.")
        absent = tuple((counts == 0).nonzero().flatten().tolist())
        return HeadReport(
            status="solved",
            heads=tuple(self.heads),
            rows=int(counts.sum()),
            classes=len(counts),
            absent_classes=absent,
            notes=tuple(notes),
        )

    @override
    def is_trained(self, name: str) -> bool:
        return is_trained(self.heads[name], self.summaries[name])

    @override
    def solve(self, name: str, options: Options, reference: LinearHead | None) -> Solution:
        has_bias = self.heads[name].bias is not None
        solution = fit_head(self.summaries[name], options, reference, has_bias, bool(self._running.norms))
        return self._suit_the_loss(solution, name) if options.calibration in ("auto", "predictive") else solution

    @override
    def trace_first_batch(self) -> Trace | None:
        if self._first is None:
            return None
        batch = self._labelled(self.runner, self._first, self._first_position)
        return trace_to_layers(self.runner, batch, self.heads, Trace())

    @override
    def _find_heads(self, runner: Runner, batch: Any, position: int) -> list[str]:
        return find_heads(self._model, runner, self._labelled(runner, batch, position), self._options)

    @override
    def _idle(self, batch: Any, position: int) -> None:
        self._trace(batch, position)

    @override
    def _read(self, batch: Any, position: int, weights: Tensor | None) -> None:
        trace, given = self._trace(batch, position)
        if self.runner.loss == "real" and not trace.gradients:
            return  # the step skipped this batch
        weights = self._admit(weights, len(given))
        for name, summary in self.summaries.items():
            features = trace.features.get(name)
            if features is None or len(features) != len(given) or trace.calls[name] > 1:
                raise HeadInitError(f"`{name}` did not see one row for each of a batch's {len(given)} labels.")
            given, weights = (column.to(features.device, non_blocking=True) for column in (given, weights))
            labels, counted = given, weights * (given != self._options.ignore_index)
            is_main = name == next(iter(self.heads))
            if name in trace.gradients:
                pull = read_pull(trace.gradients[name])
                labels, counted = pull.classes, counted * pull.strength / pull.strength.mean().clamp(min=1e-30)
                if is_main:
                    self._audit.compare(given, pull, counted > 0, trace.out_of_range)
            if is_main and not self._shuffled:
                self._audit.note_order(labels)
            summary.update(features, labels, counted)

    def _new_summary(self, layer: Layer) -> FeatureSummary:
        size = layer.weight.shape[1], classes_of(layer)
        capacity = self._options.sample_rows(*size)
        return FeatureSummary(*size, capacity, layer.weight.device, self._ranks.index, self._ranks.size)

    def _labelled(self, runner: Runner, batch: Any, position: int) -> Batch:
        batch = self._prepared(runner, batch)
        return Batch(batch, position, class_indices((self._options.get_labels or find_labels)(batch)))

    def _trace(self, raw: Any, position: int) -> tuple[Trace, Tensor]:
        batch, is_first = self._labelled(self.runner, raw, position), position == self._first_position
        if self.runner.loss != "real" and not (is_first and self.runner.loss == "probe"):
            return trace_to_layers(self.runner, batch, self.heads, Trace()), batch.labels
        trace = trace_to_loss(self.runner, batch, self.heads, self._options.ignore_index, gain=is_first)
        if is_first:
            self._gain = trace.gain
            self._one_against_rest = any(map(is_one_against_rest, trace.gradients.values()))
        if self.runner.loss == "probe":
            trace.gradients.clear()
        return trace, batch.labels

    def _suit_the_loss(self, solution: Solution, name: str) -> Solution:
        """Allow for what lies between the head and the loss: a temperature, or sigmoids in place of the softmax."""
        head = solution.head
        if self._one_against_rest and self.heads[name].bias is not None:
            # Where the exponentials sum to 1, the sigmoids are near the softmax.
            head = head._replace(bias=head.bias - head.logits(self.summaries[name].sample.features).logsumexp(1).mean())
        return solution._replace(head=head.scaled(1 / self._gain), scale=solution.scale / self._gain)
