"""Fine-tune image models from a head that is solved in closed form."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rgc_lightning.callback import RGCHeadInit as RGCHeadInit
    from rgc_lightning.gaussian import ClassStatistics as ClassStatistics
    from rgc_lightning.heads import DetectorAdapter as DetectorAdapter
    from rgc_lightning.heads import HeadInitError as HeadInitError
    from rgc_lightning.heads import HeadReport as HeadReport
    from rgc_lightning.heads import init_head as init_head
    from rgc_lightning.layers.gated_softmax import GatedSoftmax as GatedSoftmax
    from rgc_lightning.layers.multi_depth import MultiDepthClassifier as MultiDepthClassifier

# Loaded on first use, so that `init_head` does not pay for Lightning, nor `--help` for torch.
_HOMES = {
    "ClassStatistics": "gaussian",
    "DetectorAdapter": "heads",
    "GatedSoftmax": "layers.gated_softmax",
    "HeadInitError": "heads",
    "HeadReport": "heads",
    "MultiDepthClassifier": "layers.multi_depth",
    "RGCHeadInit": "callback",
    "init_head": "heads",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
