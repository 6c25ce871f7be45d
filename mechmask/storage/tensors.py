"""Reading a checkpoint's tensors one at a time, so that the model never has to fit in memory."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from mechmask.storage.checkpoints import Checkpoint, explained
from mechmask.storage.files import read_json

Reader = Callable[[str], Tensor]

_OLD_NAMES = {"lm_head.weight": "embed_out.weight"}  # as Pythia's files have it
_LORA_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# With any of these, an adapter is more than one scaled product for each matrix.
_LORA_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "target_parameters", "layer_replication")


def tensor_reader(checkpoint: Checkpoint, names: Iterable[str], prefix: str, ties: Mapping[str, str]) -> Reader | None:
    """A function from each of `names` to its tensor in fp32, with any LoRA adapter added.

    It is None where only transformers or peft can put the tensors together, as for `.bin` files or fused experts.
    A file may leave out the `prefix` of the model's body, and a tensor that `ties` maps to another.
    """
    with explained(checkpoint.name):
        files = _files_by_key(checkpoint.base or checkpoint.name)
        keys = {name: _key(name, files, prefix) or _key(ties.get(name, name), files, prefix) for name in names}
        if not all(keys.values()):
            return None

        def read(name: str) -> Tensor:
            return _read(files[keys[name]], keys[name])

        return _with_adapter(read, checkpoint.name, set(keys)) if checkpoint.base else read


def _key(name: str, files: Mapping[str, str], prefix: str) -> str:
    spellings = (name, name.removeprefix(f"{prefix}."), _OLD_NAMES.get(name, name))
    return next((key for key in spellings if key in files), "")


def _with_adapter(read_base: Reader, adapter: str, names: set[str]) -> Reader | None:
    config, file = read_json(Path(_find(adapter, "adapter_config.json"))), _find(adapter, "adapter_model.safetensors")
    changes_base = config.get("init_lora_weights") not in (True, False, "gaussian")
    if not file or config["peft_type"] != "LORA" or changes_base or any(map(config.get, _LORA_VARIANTS)):
        return None
    factors = [_LORA_FACTOR.fullmatch(key) for key in _keys(file)]
    adapted = {f"{factor[1]}.weight" if factor else "" for factor in factors}
    if not adapted <= names or "lm_head.weight" in adapted:  # merging into a tied unembedding moves the embedding too
        return None
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])

    def read(name: str) -> Tensor:
        if name not in adapted:
            return read_base(name)
        down, up = (_read(file, f"base_model.model.{name.removesuffix('.weight')}.lora_{x}.weight") for x in "AB")
        update = scale * up @ down
        return read_base(name) + (update.T if config["fan_in_fan_out"] else update)

    return read


def _files_by_key(model: str) -> dict[str, str]:
    if file := _find(model, "model.safetensors"):
        return dict.fromkeys(_keys(file), file)
    if index := _find(model, "model.safetensors.index.json"):
        shards = read_json(Path(index))["weight_map"]
        paths = {shard: cached_file(model, shard) for shard in set(shards.values())}
        return {key: paths[shard] for key, shard in shards.items()}
    return {}


def _find(model: str, file: str) -> str:
    return cached_file(model, file, _raise_exceptions_for_missing_entries=False) or ""


def _keys(file: str) -> list[str]:
    with safe_open(file, "pt") as tensors:
        return tensors.keys()


def _read(file: str, key: str) -> Tensor:
    """The file is mapped anew each time, so that its pages leave this process with the tensor."""
    with explained(file), safe_open(file, "pt") as tensors:
        return tensors.get_tensor(key).to(torch.float32)
