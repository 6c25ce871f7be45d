"""Any model's weights under their Hugging Face names: a folder, a Hub name, an adapter, or a loaded model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from mechmask.errors import InputError, require
from mechmask.lens import bridge, hooked
from mechmask.lens.forward import Model
from mechmask.lens.origin import Origin
from mechmask.storage.checkpoints import Checkpoint, explained, require_shared_tokens
from mechmask.storage.tensors import Reader, tensor_reader

type Source = Model | str | Path | Checkpoint


@dataclass(frozen=True)
class Weights:
    name: str
    origin: Origin
    tokenizer: Any
    read: Reader
    """One tensor in fp32. It may be the model's own, so copy it before changing it."""

    @classmethod
    def of(cls, source: Source, with_tokenizer: bool = True) -> "Weights":
        if isinstance(source, str | Path):
            source = Checkpoint.open(source) if with_tokenizer else Checkpoint.open_without_tokenizer(source)
        return cls._stored(source) if isinstance(source, Checkpoint) else cls._loaded(source)

    @classmethod
    def _stored(cls, checkpoint: Checkpoint) -> "Weights":
        with explained(checkpoint.name), torch.device("meta"):
            trusted = checkpoint.loading.trust_remote_code
            skeleton = transformers.AutoModelForCausalLM.from_config(checkpoint.config, trust_remote_code=trusted)
        skeleton.generation_config = checkpoint.generation_config() or skeleton.generation_config
        embedding, unembedding = _embedding_names(skeleton)
        ties = {unembedding: embedding} if _declares_tied(checkpoint.config) else {}
        read = tensor_reader(checkpoint, skeleton.state_dict(), skeleton.base_model_prefix, ties)
        if checkpoint.tokenizer is None and (read is None or checkpoint.base):  # an adapter may have added tokens
            return cls.of(checkpoint.name)
        if read is None or len(checkpoint.tokenizer or ()) > skeleton.get_input_embeddings().num_embeddings:
            whole = checkpoint.weights("float32")
            return cls(checkpoint.name, Origin.of(whole), checkpoint.tokenizer, whole.state_dict().__getitem__)
        return cls(checkpoint.name, Origin.of(skeleton), checkpoint.tokenizer, read)

    @classmethod
    def _loaded(cls, model: Model) -> "Weights":
        if not isinstance(getattr(model, "origin", None), Origin):
            raise InputError(
                f"this {type(model).__name__} did not come from mm.load or mm.to_hooked; pass one that did"
            )

        @cache
        def weights() -> Mapping[str, Tensor]:
            return (bridge if isinstance(model, TransformerBridge) else hooked).hf_weights(model)

        return cls(model.cfg.model_name, model.origin, model.tokenizer, lambda name: weights()[name].detach().float())

    @property
    def config(self) -> Any:
        return self.origin.config.get_text_config()

    @cached_property
    def skeleton(self) -> Any:
        """For names and shapes. It cannot be run."""
        with torch.device("meta"):  # where transformers initialises nothing
            return self.origin.skeleton()

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Every tensor. A tied unembedding is listed too."""
        return {name: tensor.shape for name, tensor in self.skeleton.state_dict().items()}

    @cached_property
    def embedding(self) -> str:
        return _embedding_names(self.skeleton)[0]

    @cached_property
    def unembedding(self) -> str:
        return _embedding_names(self.skeleton)[1]

    @cached_property
    def is_tied(self) -> bool:
        """Whether the unembedding is the embedding. In a loaded model, an edit may have parted them."""
        if not _declares_tied(self.origin.config):
            return False
        return torch.equal(self.read(self.embedding), self.read(self.unembedding))

    def has_token_rows(self, name: str) -> bool:
        return name in (self.embedding, self.unembedding, self.unembedding.replace(".weight", ".bias"))

    def matrix(self, name: str) -> Tensor:
        """A weight as [d_out, d_in], however its module stores it."""
        return bridge.as_linear(self.skeleton, name, self.read(name))

    def build(self, tensors: Mapping[str, Tensor]) -> Any:
        """A Hugging Face model of this architecture, which takes over `tensors`."""
        same = torch.equal(tensors[self.embedding], tensors[self.unembedding])
        return self.origin.build(tensors, tied=_declares_tied(self.origin.config) and same)


def comparable(model: Source, other: Source) -> tuple[Weights, Weights]:
    """Both models' weights, if they match one to one. Either may have tokens added after the other's last."""
    ours, theirs = Weights.of(model), Weights.of(other)
    require_same_shapes(ours, theirs)
    require_shared_tokens(ours.tokenizer, theirs.tokenizer)
    return ours, theirs


def require_same_shapes(ours: Weights, theirs: Weights) -> None:
    """But for the number of tokens."""
    problem = f"{ours.name} and {theirs.name} differ in architecture"
    for setting in ("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads"):
        first, second = (getattr(weights.config, setting, None) for weights in (ours, theirs))
        require(first == second, f"{problem}: {setting} is {first} in one and {second} in the other")
    for name in sorted({*ours.shapes, *theirs.shapes}):
        require(name in ours.shapes and name in theirs.shapes, f"{problem}: only one has {name}")
        first, second = list(ours.shapes[name]), list(theirs.shapes[name])
        fits = first[1:] == second[1:] if ours.has_token_rows(name) else first == second
        require(fits, f"{problem}: {name} has shape {first} in one and {second} in the other")


def _declares_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def _embedding_names(hf_model: Any) -> tuple[str, str]:
    names = {module: f"{name}.weight" for name, module in hf_model.named_modules()}
    return names[hf_model.get_input_embeddings()], names[hf_model.get_output_embeddings()]
