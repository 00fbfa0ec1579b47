"""Graphs on a CPU, under CUDA's rules.

A recording keeps each operator with its numbers, and with the memory that its tensors point into. A replay runs the
operators and none of the step's Python. So a rate held as a float, or a tensor that is rebound, gives other results
than an eager step does. Reading a value back, or making a tensor from host data, is refused while recording.
"""

from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from moco.system import device
from moco.training import step

aten = torch.ops.aten


class Address(NamedTuple):
    block: int
    dtype: torch.dtype
    layout: tuple

    @staticmethod
    def of(tensor):
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return Address(tensor.untyped_storage().data_ptr(), tensor.dtype, layout)

    def read(self, memory):
        return torch.empty(0, dtype=self.dtype).set_(memory[self.block], *self.layout)


def _is_address(leaf):
    return isinstance(leaf, Address)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _RefuseReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.__array__):
            raise RuntimeError(f"{function.__name__} reads a tensor on the host")
        return function(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.outside, self._made = [], {}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = _tensors((args, kwargs))
        masked = any(tensor.dtype == torch.bool for tensor in given[1:])
        sized_by_data = torch.Tag.dynamic_output_shape in operator.tags and (operator != aten.index.Tensor or masked)
        if torch.Tag.data_dependent_output in operator.tags or sized_by_data:
            raise RuntimeError(f"{operator} reads a tensor on the host")
        if operator == aten.lift_fresh.default and given[0].ndim:
            raise RuntimeError("a tensor is made from host data")
        blocks = {Address.of(tensor).block: tensor.untyped_storage() for tensor in given}
        self.outside |= {block: storage for block, storage in blocks.items() if block not in self._made}
        inputs = tree_map(lambda x: Address.of(x) if isinstance(x, torch.Tensor) else x, (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        outputs = [None if (block := Address.of(tensor).block) in blocks else block for tensor in _tensors(result)]
        self._made |= set(outputs)
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if operator.namespace != "profiler" and (writes or operator.namespace == "c10d" or set(outputs) - {None}):
            self.operators.append((operator, inputs, outputs))
        return result

    @torch.no_grad()
    def play(self):
        memory = {0: torch.UntypedStorage()} | self.outside  # an empty tensor, as frozen BatchNorm saves, has none

        def read(leaf):
            return leaf.read(memory) if _is_address(leaf) else leaf

        for operator, inputs, outputs in self.operators:
            args, kwargs = tree_map(read, inputs, is_leaf=_is_address)
            result = operator(*args, **kwargs)
            if operator.namespace == "c10d":
                torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
            memory.update((block, t.untyped_storage()) for block, t in zip(outputs, _tensors(result)) if block)
        return memory


class CpuGraphs:
    """Stands in for `CudaGraphs`."""

    def run(self, function):
        return function()

    def rehearse(self, function):
        return function(), None

    def memory(self):
        return 1e9, 80e9

    def release(self):
        pass

    def record(self, function):
        with _RefuseReads(), Tape() as tape:
            outcome = function()

        def replay():
            memory = tape.play()
            for tensor in _tensors((outcome.loss, outcome.metrics)):
                tensor.copy_(Address.of(tensor).read(memory))
            return outcome

        return replay


def take_gpu_path(patch=setattr, graphs=True):
    """Have the CPU run what a GPU would. `patch` may be pytest's `monkeypatch.setattr`."""
    patch(device, "GPU_PATH", {"cuda", "cpu"})
    if graphs:
        patch(step, "graphs_for", lambda _: CpuGraphs())
