"""Solve the head of the smallest model of every timm module, and check it by the model's own output.

python -m benchmarks.timm_sweep
"""

import json
from collections import Counter

import timm
import torch

from benchmarks.measuring import RESULTS
from rgc_lightning.heads import HeadInitError
from tests.zoo import assert_model_follows_its_head


def smallest(module):
    def parameters(name):
        try:
            with torch.device("meta"):
                return sum(parameter.numel() for parameter in timm.create_model(name).parameters())
        except Exception:  # a few constructors compute with their tensors
            return float("inf")

    names = timm.list_models(module=module)
    # Building every variant takes long, so only those named like small ones are, with a few from the top of the list.
    hints = ("test", "atto", "tiny", "small", "xs", "nano", "mini", "b0", "_s", "18", "_t")
    likely = [name for hint in hints for name in names if hint in name and "enc" not in name]
    return min(dict.fromkeys([*likely[:3], *names[:2], names[-1]]), key=parameters)


def outcome(name):
    torch.manual_seed(0)
    config = timm.get_pretrained_cfg(name)
    channels, size, _ = config.input_size
    shrinks = config.fixed_input_size and size > 256
    arguments = {"img_size": 256} if shrinks else {}
    free_size = 126 if size % 14 == 0 and size % 32 else 128  # a multiple of the patch size
    size = 256 if shrinks else size if config.fixed_input_size else free_size
    try:
        report = assert_model_follows_its_head(timm.create_model(name, num_classes=3, **arguments), size, channels)
    except HeadInitError as refusal:
        return "refused", str(refusal)
    except AssertionError:
        return "wrong", ""
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"[:200]
    return "verified", ", ".join(report.heads)


if __name__ == "__main__":
    path = RESULTS / "timm_sweep.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    RESULTS.mkdir(exist_ok=True)
    for module in timm.list_modules():
        if module not in results:
            name = smallest(module)
            results[module] = " | ".join([name, *outcome(name)])
            path.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
            print(results[module], flush=True)
    print(dict(Counter(line.split(" | ")[1] for line in results.values())))
