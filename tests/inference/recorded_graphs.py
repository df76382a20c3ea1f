"""CUDA graphs' rules, on a CPU: capturing changes nothing, and a replay runs the recorded operators on the recorded
memory, with no Python. What CUDA cannot capture raises."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            raise RuntimeError(f"{operator} may read a value on the host")
        if operator is torch.ops.aten.lift_fresh.default and args[0].dim():
            raise RuntimeError("a tensor is copied from the host")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in operator._schema.arguments if each.is_write]
        self.overwritten += [(each.detach(), each.clone()) for each in _tensors(written)]
        result = operator(*args, **kwargs)
        self.calls.append((operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            for recorded, new in zip(_tensors(result), _tensors(operator(*args, **kwargs)), strict=True):
                if recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)


@contextmanager
def recorded_graphs():
    """Stands in for `torch.cuda`'s graphs and streams. Gives the list of the graphs captured."""
    graphs = []

    @contextmanager
    def capturing(graph, **options):
        real(graph, **options)
        try:
            with graph:
                yield
            graphs.append(graph)
        finally:
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)

    real, stream = mock.create_autospec(torch.cuda.graph), mock.create_autospec(torch.cuda.Stream, instance=True)
    streams = {"Stream": lambda device: stream, "current_stream": lambda device: stream, "stream": nullcontext}
    with mock.patch.multiple(torch.cuda, CUDAGraph=RecordedGraph, graph=capturing, **streams):
        yield graphs
