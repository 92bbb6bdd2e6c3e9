"""Solve the head of the smallest model of every timm module, plain and multi-depth, and check it by its output.

python -m benchmarks.timm_sweep
"""

import json
from collections import Counter

import timm
import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2

from benchmarks.measuring import RESULTS
from rgc_lightning import MultiDepthClassifier
from rgc_lightning.heads import HeadInitError
from tests.zoo import assert_model_follows_its_head, pictures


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


def check_plain(network, size, channels):
    return ", ".join(assert_model_follows_its_head(network, size, channels).heads)


def check_multi_depth(network, size, channels):
    """Solve it, take a training step with layer decay, and stop it after its first block."""
    model, (images, labels) = MultiDepthClassifier(network, 3), pictures(size, 3, channels)
    assert_model_follows_its_head(model, size, channels)
    optimizer, before = (
        create_optimizer_v2(model, "adamw", 1e-4, layer_decay=0.9),
        model.forward_features(images).detach(),
    )
    F.cross_entropy(model.train()(images), labels).backward()
    optimizer.step()
    assert any(each.grad is not None and each.grad.any() for each in network.parameters())
    with torch.no_grad():
        model.eval().read_all_depths()
        after, width = model.forward_features(images), 2 * next(iter(model.depths.values()))
        assert after.isfinite().all()
        assert not torch.equal(after, before)
        model.set_scaling(model.center, torch.arange(len(model.scale)) < width)
        torch.testing.assert_close(model.forward_features(images)[:, :width], after[:, :width])
    return f"{len(model.depths)} depths from {next(iter(model.depths))}"


def outcome(name, check):
    torch.manual_seed(0)
    config = timm.get_pretrained_cfg(name)
    channels, size, _ = config.input_size
    shrinks = config.fixed_input_size and size > 256
    arguments = {"img_size": 256} if shrinks else {}
    free_size = 126 if size % 14 == 0 and size % 32 else 128  # a multiple of the patch size
    size = 256 if shrinks else size if config.fixed_input_size else free_size
    try:
        details = check(timm.create_model(name, num_classes=3, **arguments), size, channels)
    except HeadInitError as refusal:
        return "refused", str(refusal)
    except AssertionError:
        return "wrong", ""
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"[:200]
    return "verified", details


if __name__ == "__main__":
    path = RESULTS / "timm_sweep.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    RESULTS.mkdir(exist_ok=True)
    for module in timm.list_modules():
        cases = {module: check_plain, f"{module}, multi-depth": check_multi_depth}
        for case, check in cases.items():
            if case not in results:
                name = next((results[each].split(" | ")[0] for each in cases if each in results), None) or smallest(
                    module
                )
                results[case] = " | ".join([name, *outcome(name, check)])
                path.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
                print(results[case], flush=True)
    print(dict(Counter(line.split(" | ")[1] for line in results.values())))
