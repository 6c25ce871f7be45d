"""How a model is loaded. This module is light, because `--help` imports it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

lazy import torch

from mechmask.errors import InputError, require
lazy from mechmask.storage.checkpoints import Checkpoint

DType = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class Loading:
    """Where models are put, and in which precision."""

    dtype: DType = "float32"
    """The type that weights are held and saved in. Logits, and the weights that are being trained, stay in float32."""
    device: str = "auto"
    """Such as cpu, cuda:1 or mps. auto takes CUDA if it is there, and else the CPU."""
    trust_remote_code: bool = False
    """Allow a model to run the code that comes with it."""

    def __post_init__(self) -> None:
        """In Python, torch's own types and devices stand for their names."""
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        object.__setattr__(self, "device", "auto" if self.device is None else str(self.device))
        require(self.dtype in get_args(DType), f"dtype must be one of {', '.join(get_args(DType))}, not {self.dtype}")

    def open(self, model: str | Path) -> Checkpoint:
        """A checkpoint whose weights will be loaded this way."""
        return Checkpoint.open(model, **vars(self))


def pick_device(name: str = "auto") -> torch.device:
    """Each process of a launcher takes its own GPU. MPS is used only on request, since it can give wrong results."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    except RuntimeError as error:
        raise InputError(f"{name!r} is not a device; give one such as cpu, cuda:1 or mps") from error
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        is_there = present and present.type == device.type and (device.index or 0) < torch.accelerator.device_count()
        require(is_there, f"this machine has no device {name}")
    return device
