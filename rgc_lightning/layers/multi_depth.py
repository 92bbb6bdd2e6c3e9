"""A classifier that reads a timm backbone at several depths."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rgc_lightning.layers.multi_depth_readers import create_reader

LAST_LAYER = "last"


class MultiDepthClassifier(nn.Module):
    """One Linear on the pooled outputs of a timm backbone's blocks, and of its last layer.

    The last layer of a pretrained network is specialised to the task that it was trained on, and the blocks below it
    often tell new classes apart better. Each block gives two depths: its channels' means and their standard deviations
    over positions. `RGCHeadInit` or `init_head` solves the head, and sets each depth's centre and scale. A depth that
    is not chosen gets a scale of 0, and the blocks above the highest chosen one are not run.

    Args:
        backbone: A model from `timm.create_model`. Its own classifier is removed.
        num_classes: The number of outputs.

    Attributes:
        depths: The name and width of each depth, in the order of the head's inputs.
        center: Subtracted from the D pooled features.
        scale: Multiplies them after that.
        head: The Linear from D features to `num_classes`.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, backbone: Any, num_classes: int) -> None:
        super().__init__()
        if not hasattr(backbone, "forward_intermediates") or not hasattr(backbone, "reset_classifier"):
            raise TypeError(
                f"Expected `backbone` to come from timm.create_model, without features_only, "
                f"got a {type(backbone).__name__}."
            )
        if num_classes < 1:
            raise ValueError(f"Expected `num_classes` to be at least 1, got {num_classes}.")
        self.backbone = backbone
        self.num_classes = num_classes
        self.backbone.reset_classifier(0)
        *blocks, last = self._trace()

        names = [f"{name}.{statistic}" for name in self._reader.names for statistic in ("mean", "std")]
        samples = [*(half for block in blocks for half in block.chunk(2)), last]
        self.depths = {name: len(sample) for name, sample in zip([*names, LAST_LAYER], samples, strict=True)}
        # Blocks differ a hundredfold in size. Until the head is solved, the traced image brings each to about 1.
        sizes = [*(block.square().mean().sqrt().expand_as(block) for block in blocks), torch.ones_like(last)]
        like = next(backbone.parameters())
        self.register_buffer("scale", torch.cat(sizes).clamp(min=1e-2).reciprocal().to(like.dtype))
        self.register_buffer("center", torch.zeros_like(self.scale))
        self.head = nn.Linear(len(self.scale), num_classes, device=like.device, dtype=like.dtype)
        self._stop_after(len(blocks) + 1)
        self.register_load_state_dict_post_hook(_after_loading)

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The backbone's, from which timm's data helpers read the preprocessing."""
        return {**self.backbone.pretrained_cfg, "classifier": "head"}

    @property
    def chosen_depths(self) -> list[str]:
        """The depths whose scale is not 0."""
        scales = self.scale.cpu().split(list(self.depths.values()))
        return [name for name, scale in zip(self.depths, scales, strict=True) if scale.any()]

    def set_scaling(self, center: Tensor, scale: Tensor) -> None:
        """Set `center` [D] and `scale` [D], and stop accordingly."""
        self.center.copy_(center)
        self.scale.copy_(scale)
        self.follow_scale()

    def follow_scale(self) -> None:
        """From now on, stop after the highest depth whose scale is not 0."""
        highest = max(map(list(self.depths).index, self.chosen_depths), default=0)
        self._stop_after(highest // 2 + 1)

    @torch.no_grad()
    def read_all_depths(self) -> None:
        """Run the whole backbone again, and give a scale of 1 to the depths that were not chosen."""
        self.scale.masked_fill_(self.scale == 0, 1)
        self._stop_after(len(self._reader.names) + 1)

    def forward_features(self, images: Tensor, all_depths: bool = False) -> Tensor:
        """Return the pooled features [B, D] of `images` [B, C, H, W].

        Blocks above the highest chosen depth give zeros, unless `all_depths` is set.
        """
        readings = self._reader(self.backbone, images, len(self._reader.names) + 1 if all_depths else self._readings)
        features = torch.cat([reading.to(readings[0].dtype) for reading in readings], 1)
        return nn.functional.pad(features, (0, len(self.scale) - features.shape[1]))

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Return the logits [B, K] for `features` [B, D], or with `pre_logits` the head's input."""
        features = ((features - self.center) * self.scale).to(self.head.weight.dtype)
        return features if pre_logits else self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [B, K] of `images` [B, C, H, W]."""
        logits = self.forward_head(self.forward_features(images))
        if torch.is_grad_enabled() and torch.distributed.is_available() and torch.distributed.is_initialized():
            # DDP wraps the model before the depths are chosen, and then waits for a gradient of every parameter.
            idle = [each for name, each in self.backbone.named_parameters() if not name.startswith(self._blocks_run)]
            logits = logits + sum(each.unsqueeze(0)[:0].sum() for each in idle if each.requires_grad)
        return logits

    def get_classifier(self) -> nn.Linear:
        return self.head

    def no_weight_decay(self) -> set[str]:
        """Name the parameters that timm's optimiser factory exempts from weight decay."""
        return {f"backbone.{name}" for name in getattr(self.backbone, "no_weight_decay", set)()}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return the layer of each parameter's name, for timm's layer decay: the backbone's own, then the head."""
        from timm.models import group_parameters

        layers = group_parameters(self.backbone, self.backbone.group_matcher(coarse=coarse), reverse=True)
        top = max(layers.values()) + 1
        return lambda name: layers.get(name.removeprefix("backbone."), top) if name.startswith("backbone.") else top

    def _trace(self) -> list[Tensor]:
        """Create the reader, and return its readings of one image of noise."""
        from timm.models import get_model_input_config

        like = next(self.backbone.parameters())
        shape = get_model_input_config(self.backbone)["input_size"]
        image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)
        modes = {module: module.training for module in self.backbone.modules()}
        try:
            self._reader = create_reader(self.backbone.eval(), image)
            with torch.no_grad():
                return [each[0].float() for each in self._reader(self.backbone, image, len(self._reader.names) + 1)]
        finally:
            self.backbone.train()  # which also clears the attention biases that some families cache in eval mode
            for module, mode in modes.items():
                module.training = mode

    def _stop_after(self, readings: int) -> None:
        # Plain Python values, so that `forward` neither waits for the device nor breaks a compiled graph.
        self._readings = readings
        self._blocks_run = tuple(f"{name}." for name in self._reader.blocks_run(readings))


def _after_loading(model: MultiDepthClassifier, incompatible_keys: Any) -> None:
    if not model.scale.is_meta:
        model.follow_scale()
