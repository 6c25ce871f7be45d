"""The Hugging Face side of a model: what is needed, besides its weights, to build it again."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accelerate import init_empty_weights
from torch import Tensor


@dataclass(frozen=True)
class Origin:
    model_class: Any
    config: Any
    generation_config: Any

    @classmethod
    def of(cls, hf_model: Any) -> "Origin":
        return cls(type(hf_model), copy.deepcopy(hf_model.config), copy.deepcopy(hf_model.generation_config))

    def skeleton(self, tied: bool = False) -> Any:
        """The model's modules, whose weights have shapes and no values."""
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
        with init_empty_weights(include_buffers=False):
            hf_model = self.model_class(config)
        hf_model.generation_config = copy.deepcopy(self.generation_config)
        return hf_model.eval()

    def build(self, weights: Mapping[str, Tensor], tied: bool = False) -> Any:
        """A Hugging Face model that takes over `weights`."""
        hf_model = self.skeleton(tied)
        hf_model.load_state_dict(weights, assign=True)
        hf_model.tie_weights()
        return hf_model.to(next(iter(weights.values())).device)
