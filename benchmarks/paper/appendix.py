"""The appendix: train only the head at two weight decays, and compare its test loss with its training loss.

python -m benchmarks.paper.appendix --data DATA
"""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measuring import data_folder, record
from benchmarks.paper.heads import features, fit_heads

BATCH = 50


def descend(layer, rows, labels, steps, lr, weight_decay):
    optimizer = torch.optim.SGD(layer.parameters(), lr, momentum=0.9, weight_decay=weight_decay, fused=True)
    for batch in torch.randint(len(rows), (steps, BATCH)):
        optimizer.zero_grad()
        F.cross_entropy(layer(rows[batch]), labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def judge(layer, splits):
    train, test = (float(F.cross_entropy(layer(splits[name][0]), splits[name][1])) for name in ("train", "test"))
    rows, labels = splits["test"]
    accuracy = 100 * float((layer(rows).argmax(1) == labels).float().mean())
    return {"accuracy": accuracy, "train_loss": train, "test_loss": test, "ratio": test / train}


if __name__ == "__main__":
    splits = features(data_folder(__doc__))
    rows, labels = splits["train"]
    for name, head in {**fit_heads(rows, labels)[1], "random": None}.items():
        for decay in (0.05, 0.0005):
            torch.manual_seed(0)
            layer = nn.Linear(rows.shape[1], int(labels.max()) + 1)
            if head is not None:
                layer.load_state_dict(head._asdict())
            descend(layer, rows, labels, 5000, 0.01, decay)
            record("paper", f"appendix, {name}, decay {decay}", **judge(layer, splits))
        if name in ("rgc", "random"):
            descend(layer, rows, labels, 20_000, 1e-4, decay)
            record("paper", f"appendix, {name}, decay {decay}, 20,000 more steps", **judge(layer, splits))
