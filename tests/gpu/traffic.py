"""Counts what would hold a GPU up: forward calls, waits of the host, and copies."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS = {"item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__"}
READS |= {"__index__", "__contains__"}
COPIES = {"cat", "concatenate", "stack", "index_select", "gather", "__getitem__", "clone", "pad"}
COPIES |= {"contiguous", "reshape", "flatten", "ravel", "repeat", "repeat_interleave"}


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Traffic(TorchFunctionMode):
    def __init__(self, model):
        super().__init__()
        self.counts, self._embedding = Counter(), model.get_input_embeddings().weight

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name, counts = function(*args, **kwargs or {}), function.__name__, self.counts
        given, made = tensors(args, kwargs), tensors(result)
        is_there = any(tensor.is_cuda for tensor in given)
        counts["forward calls"] += name == "embedding" and args[1] is self._embedding
        if name in READS and is_there:
            counts["waits"] += 1
            self._moved(given[0].nbytes if name in ("tolist", "numpy") else 8)
        elif name in ("to", "cpu", "cuda", "tensor", "as_tensor"):
            if made[0].is_cuda != (bool(given) and given[0].is_cuda):
                counts["waits"] += not (kwargs or {}).get("non_blocking")
                self._moved(made[0].nbytes)
        elif name in ("__setitem__", "copy_") and is_there:
            counts["bytes copied"] += sum(tensor.nbytes for tensor in tensors(args[-1]))
        elif name in COPIES and is_there:
            places = {tensor.untyped_storage().data_ptr() for tensor in given}
            is_new = made[0].untyped_storage().data_ptr() not in places
            counts["bytes copied"] += is_new * made[0].nbytes
        if name in ("__getitem__", "__setitem__") and args[0].is_cuda:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            counts["waits"] += sum(isinstance(each, list) for each in index)
            counts["waits"] += sum(not t.is_cuda or t.dtype == torch.bool for t in tensors(index))
        return result

    def _moved(self, size):
        self.counts.update({"bytes copied": size, "of them over the bus": size})
