"""Find the blocks of a network by running it once."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def find_blocks(network: nn.Module, images: Tensor) -> dict[str, torch.Size]:
    """Return the name and output shape of each block, in the order in which they run.

    A block is a member of a list of modules, and everything that the network passes on goes through its output. That
    leaves out shortcuts, side branches and the layers inside a residual branch.
    """
    calls: list[tuple[str, Any, torch.Size]] = []

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == len(images):
            calls.append((name, output.grad_fn, output.shape))

    with ExitStack() as hooks, torch.inference_mode(False), torch.enable_grad():
        for name in _list_members(network):
            hooks.enter_context(network.get_submodule(name).register_forward_hook(partial(note, name)))
        # With constant parameters, the autograd graph holds only what depends on the images.
        state = [*network.named_parameters(), *network.named_buffers()]
        constants = {name: each.clone().detach() if each.is_inference() else each.detach() for name, each in state}
        output = torch.func.functional_call(network, constants, images.clone().requires_grad_())

    trunk, counts = _cut_vertices(output.grad_fn), Counter(name for name, _, _ in calls)
    blocks = {}
    for name, node, shape in calls:
        if node in trunk and counts[name] == 1:
            trunk.remove(node)  # a stage returns its last block's output again
            blocks[name] = shape
    return blocks


def _list_members(network: nn.Module) -> list[str]:
    """Name the members of every Sequential, ModuleList and run of like modules, except single layers."""
    names = []
    for prefix, parent in network.named_modules():
        if isinstance(parent, nn.Sequential | nn.ModuleList) or len({type(each) for each in parent.children()}) == 1:
            for name, member in parent.named_children():
                if any(weight.ndim > 1 for layer in member.children() for weight in layer.parameters()):
                    names.append(f"{prefix}.{name}".lstrip("."))
    return names


def _cut_vertices(root: Any) -> set[Any]:
    """Return the nodes of an autograd graph that lie on every path from `root` to the input."""

    def sources(node: Any) -> list[Any]:
        return [source for source, _ in node.next_functions if source is not None]

    consumers: Counter[Any] = Counter()
    pending = [root]
    while pending:
        for source in sources(pending.pop()):
            consumers[source] += 1
            if consumers[source] == 1:
                pending.append(source)

    # In topological order, a node is a cut vertex if no other node that has been reached is still to be visited.
    cuts, ready, reached = set(), [root], {root}
    while ready:
        reached.remove(node := ready.pop())
        if not reached:
            cuts.add(node)
        for source in sources(node):
            reached.add(source)
            consumers[source] -= 1
            if not consumers[source]:
                ready.append(source)
    return cuts
