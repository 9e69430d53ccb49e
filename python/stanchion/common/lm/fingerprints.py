"""Telling models apart by their weights, whatever their name, folder or device."""

import hashlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from stanchion.common.lm.loading import Model

_HALVES = (torch.bfloat16, torch.float16)
_SUMMED_AT_ONCE, _SIDE = 2**20, 512


def fingerprint(model: Model, *, without: str | None = None) -> str:
    """Digests of the weights' signs, and of their values in bfloat16, float16 and float32.

    A type that the model's own cannot be rounded to is left empty, and `are_one_model` compares the
    others. So a model stays itself in a narrower type, and any other change of a value shows.

    Args:
        without: Leaves out the weights that have this in their names.
    """
    types = [model.dtype] if model.dtype in _HALVES else [*_HALVES, torch.float32]
    signs, digests = hashlib.sha256(), {dtype: hashlib.sha256() for dtype in types}
    for weight in _weights(model, without):
        values = weight.detach().flatten()
        signs.update(str(tuple(weight.shape)).encode())
        signs.update(values[:: len(values) // 4099 + 1].float().signbit().cpu().numpy().tobytes())
        for dtype, digest in digests.items():
            sums = [_sums(piece.to(dtype)) for piece in values.split(_SUMMED_AT_ONCE)]
            digest.update(torch.cat(sums).cpu().numpy().tobytes())
    parts = [digests[t].hexdigest()[:12] if t in digests else "" for t in (*_HALVES, torch.float32)]
    return "-".join([signs.hexdigest()[:16], *parts])


def _sums(values: Tensor) -> Tensor:
    """Of the rows and columns of their bits: exact on any device, and few to bring to the host."""
    data = values.view(torch.uint8)
    if gap := -len(data) % (8 * _SIDE):
        data = pad(data, (0, gap))
    words = (data.clone() if data.storage_offset() % 8 else data).view(torch.int64).view(-1, _SIDE)
    return torch.cat([words.sum(0), words.sum(1)])


def _weights(model: Model, without: str | None) -> Iterator[Tensor]:
    """Offloaded ones are fetched, one at a time."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    for name, weight in model.named_parameters():
        if without and without in name:
            continue
        if not weight.is_meta:
            yield weight
        elif name not in tied:  # offloading unties them
            from accelerate.utils import align_module_device

            path, _, own_name = name.rpartition(".")
            with align_module_device(owner := model.get_submodule(path), "cpu"):
                yield getattr(owner, own_name)


def weights_digest(weights: Iterable[torch.Tensor]) -> str:
    """Changes with any one value. Widening half precision to float32 does not change it."""
    digest = hashlib.sha256()
    for weight in weights:
        if weight.is_meta:
            raise ValueError("model must have all its weights in memory, and none offloaded")
        digest.update(str(tuple(weight.shape)).encode())
        for values in weight.detach().flatten().split(2**22):
            digest.update(values.float().cpu().numpy())
    return digest.hexdigest()
