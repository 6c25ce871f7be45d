"""Opening Hugging Face checkpoints: a folder or a Hub name, a whole model or a LoRA adapter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file
from transformers.utils import logging as hf_logging

from mechmask.errors import InputError, first_line, optional, require
from mechmask.storage.files import read_json, short_name


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """The device asked for; otherwise CUDA, MPS or the CPU, whichever is there first."""
    if device is not None:
        return torch.device(device)
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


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
    trust_remote_code: bool

    @classmethod
    def open(cls, model: str | Path, *, trust_remote_code: bool = False) -> "Checkpoint":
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
            has_own = not base or transformers.utils.has_file(name, "tokenizer_config.json")
            source = name if has_own else base
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        # Without its files, a tokenizer is built all the same, from the special tokens alone.
        require(len(tokenizer) > len(tokenizer.all_special_ids), f"model {name}: its tokenizer files are missing")
        return cls(name, base, config, tokenizer, trust_remote_code)

    @classmethod
    def open_with_base(cls, model: str, base: str, trust_remote_code: bool) -> tuple["Checkpoint", "Checkpoint"]:
        tuned, origin = (cls.open(name, trust_remote_code=trust_remote_code) for name in (model, base))
        require_same_tokens(tuned.tokenizer, origin.tokenizer)
        return tuned, origin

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

    def weights(self, **options: Any) -> Any:
        """The model in fp32, whatever it was saved in, with any adapter merged."""
        with explained(self.name), quietly():
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                self.base or self.name,
                dtype=torch.float32,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **options,
            )
            missing = sorted(found["missing_keys"])
            require(not missing, f"model {self.name}: the checkpoint lacks weights such as {missing[:1]}")
            if self.base:
                if len(self.tokenizer) > model.get_input_embeddings().num_embeddings:
                    model.resize_token_embeddings(len(self.tokenizer))
                model = optional("peft", "lora").PeftModel.from_pretrained(model, self.name).merge_and_unload()
        rows, tokens = model.get_input_embeddings().num_embeddings, len(self.tokenizer)
        require(tokens <= rows, f"model {self.name}: {tokens} tokens but {rows} embeddings; resize the embeddings")
        return model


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
