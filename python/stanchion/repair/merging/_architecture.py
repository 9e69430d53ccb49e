"""What transformers knows of a checkpoint's tensors: their names once loaded, and which are one."""

from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)


class Architecture:
    """A model without weights."""

    def __init__(self, model: Any) -> None:
        self.model, self._tensors = model, model.state_dict()
        mapping = get_model_conversion_mapping(model)
        self._renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, WeightConverter)]
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)  # a head, to its embeddings

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """None unless transformers itself has the model's code."""
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with torch.device("meta"):
                return cls(getattr(transformers, (config.architectures or [""])[0])(config))
        except (ValueError, OSError, AttributeError, ImportError):
            return None

    def name(self, key: str) -> str:
        """As in the loaded model, except that experts which are stored apart stay apart."""
        if key in self._tensors:
            return key
        prefix = self.model.base_model_prefix
        return rename_source_key(key, self._renamings, [], prefix, self._tensors)[0]

    def stored(self, name: str, tensor: Tensor | None = None) -> dict[str, Tensor]:
        """What saving makes of one loaded tensor. Without its values, only the names count."""
        given = {name: self._tensors[name] if tensor is None else tensor}
        return dict(revert_weight_conversion(self.model, given))

    def is_converted(self, name: str) -> bool:
        """Whether loading does more to this tensor than to rename it."""
        return any(
            rename_source_key(key, self._renamings, self._converters)[1]
            for key in self.stored(name)
        )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors
