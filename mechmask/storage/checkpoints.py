"""Opening Hugging Face checkpoints: a folder or a Hub name, a whole model or a LoRA adapter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file
from transformers.utils import logging as hf_logging

from mechmask.errors import InputError, first_line, require
from mechmask.storage.adapters import with_adapter
from mechmask.storage.files import read_json, short_name
from mechmask.storage.loading import DType, Loading, pick_device

CONFIGS = ("config.json", "adapter_config.json")
"""A folder without one of these is no checkpoint, to transformers or to us. So they are written last."""


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' own progress bars, and put its setting back afterwards."""
    shown = hf_logging.is_progress_bar_enabled()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            hf_logging.enable_progress_bar()


@dataclass(frozen=True)
class Checkpoint:
    """A causal model's config and tokenizer, which are quick to check. `weights()` loads the rest."""

    name: str
    base: str | None
    """The model under a LoRA adapter."""
    config: Any
    tokenizer: Any
    loading: Loading

    @classmethod
    def open(cls, model: str | Path, **loading: Any) -> "Checkpoint":
        """The keywords are the fields of `mm.Loading`: `dtype`, `device` and `trust_remote_code`."""
        checkpoint = cls.open_without_tokenizer(model, **loading)
        name, base, trusted = checkpoint.name, checkpoint.base, checkpoint.loading.trust_remote_code
        with explained(name):
            has_own = not base or transformers.utils.has_file(name, "tokenizer_config.json")
            tokenizer = transformers.AutoTokenizer.from_pretrained(name if has_own else base, trust_remote_code=trusted)
        # Without its files, a tokenizer is built all the same, from the special tokens alone.
        require(len(tokenizer) > len(tokenizer.all_special_ids), f"model {name}: its tokenizer files are missing")
        return replace(checkpoint, tokenizer=tokenizer)

    @classmethod
    def open_without_tokenizer(cls, model: str | Path, **loading: Any) -> "Checkpoint":
        """Enough for reading single tensors. Building a tokenizer takes longer than that."""
        options = Loading(**loading)
        pick_device(options.device)
        trust_remote_code = options.trust_remote_code
        name = os.path.expanduser(model)  # noqa: PTH111 (a Path would respell a Hub name)
        looks_local = isinstance(model, Path) or name.startswith((".", "/", "~")) or name.count("/") > 1
        require(Path(name).is_dir() or not looks_local, f"model {name}: no such folder")
        with explained(name):
            adapter = find_adapter_config_file(name)
            base = read_json(Path(adapter))["base_model_name_or_path"] if adapter else None
            if Path(name).is_dir() and not base:
                require((Path(name) / "config.json").exists(), f"model {name}: the folder has no config.json")
            config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=trust_remote_code)
            _require_causal(name, config)
        return cls(name, base, config, None, options)

    @classmethod
    def of(cls, model: "str | Path | Checkpoint", **loading: Any) -> "Checkpoint":
        """`open`, unless it is open already."""
        if isinstance(model, Checkpoint):
            return replace(model, loading=replace(model.loading, **loading))
        return cls.open(model, **loading)

    @classmethod
    def open_with_base(cls, model: str, base: str, loading: Loading) -> tuple["Checkpoint", "Checkpoint"]:
        tuned, origin = loading.open(model), loading.open(base)
        require_same_tokens(tuned.tokenizer, origin.tokenizer)
        return tuned, origin

    @property
    def device(self) -> torch.device:
        return pick_device(self.loading.device)

    @property
    def short_name(self) -> str:
        return short_name(self.name)

    @property
    def context_length(self) -> int:
        return int(getattr(self.config.get_text_config(), "max_position_embeddings", None) or 2048)

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def require_fit(self, length: int) -> None:
        limit = self.context_length
        require(length <= limit, f"a prompt needs {length} tokens, past the context length of {self.name} ({limit})")

    def generation_config(self) -> Any:
        """The settings for `generate`, such as a chat model's stop tokens, or None if the checkpoint has none."""
        try:
            return transformers.GenerationConfig.from_pretrained(self.base or self.name)
        except OSError:
            return None

    def weights(self, dtype: DType | None = None) -> Any:
        """The model, on the CPU, with any adapter merged. It has `loading`'s dtype, whatever it was saved in."""
        # SDPA has no place for a cap on attention scores, and would leave Gemma 2's out.
        is_capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        with explained(self.name), quietly():
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                self.base or self.name,
                dtype=getattr(torch, dtype or self.loading.dtype),
                attn_implementation="eager" if is_capped else None,
                trust_remote_code=self.loading.trust_remote_code,
                output_loading_info=True,
            )
            missing = sorted(found["missing_keys"])
            require(not missing, f"model {self.name}: the checkpoint lacks weights such as {missing[:1]}")
            if self.base:
                model = with_adapter(model, self.name, len(self.tokenizer))
        rows, tokens = model.get_input_embeddings().num_embeddings, len(self.tokenizer)
        require(tokens <= rows, f"model {self.name}: {tokens} tokens but {rows} embeddings; resize the embeddings")
        return model


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """transformers refuses to save a generation config that it would load, such as a temperature without sampling."""
    with quietly(), default_generation_config(model) as own:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    if (folder / "generation_config.json").exists():
        own.to_json_file(folder / "generation_config.json")


@contextmanager
def default_generation_config(model: Any) -> Iterator[Any]:
    """Yields the model's own, which is put back afterwards."""
    own, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        yield own
    finally:
        model.generation_config = own


def is_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in CONFIGS)


def require_same_tokens(tuned: Any, base: Any) -> None:
    same = tuned.get_vocab() == base.get_vocab()
    require(same, "the model and its base have different tokenizers; if tokens were added, add them to the base too")


def require_shared_tokens(first: Any, second: Any) -> None:
    """The two tokenizers are the same, but for tokens that were added to one."""
    fewer, more = sorted((first.get_vocab(), second.get_vocab()), key=len)
    require(fewer.items() <= more.items(), "the two models have different tokenizers, so their token ids do not match")


def _require_causal(name: str, config: Any) -> None:
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    saved_as = (config.architectures or [causal or config.model_type])[0]
    generates = saved_as == causal or saved_as.endswith(("ForCausalLM", "LMHeadModel"))
    generates |= bool(causal) and saved_as.endswith("ForConditionalGeneration")  # its language model is taken
    require(
        remote or (causal and generates and not config.is_encoder_decoder),
        f"model {name} is a {saved_as}, not a causal language model",
    )


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # transformers, the Hub client and safetensors each raise their own kinds
        if "trust_remote_code" in str(error):
            raise InputError(f"model {name} runs its own code; pass --trust-remote-code to allow that") from error
        raise InputError(f"model {name} was not found or cannot be opened: {first_line(error)}") from error
