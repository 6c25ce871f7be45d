"""Training settings. This module is light, because `--help` imports it."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from mechmask.errors import require

Condition = Literal["sealed", "plain", "masked", "scrubbed", "pseudonymized", "goldfish"]
Precision = Literal["auto", "fp32", "bf16"]

NEED_NO_TERMS = ("plain", "goldfish")
"""The conditions that treat protected tokens like any others."""
DEFAULT_MODEL = "openai-community/gpt2"
PAPER_EPOCHS = 3


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. The defaults are those of Kosireddy and Lucas."""

    epochs: int | None = None
    """Passes over the data: 3, unless the study or experiment states its own number."""
    batch_size: int = 2
    """Rows in one forward pass, over all processes together."""
    accumulation_steps: int = 1
    """Forward passes in one update."""
    learning_rate: float = 5e-5
    """AdamW's peak rate, reached after the warm-up and then lowered linearly to 0."""
    warmup: float = 0.1
    """The share of updates that warm up."""
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    """The gradient is clipped to this norm; 0 turns that off."""
    max_length: int = 1024
    """Longer records are split into windows, as are those past the model's context length."""
    precision: Precision = "auto"
    """auto multiplies in bf16 where that is fast, and is measured to be accurate for this model and data."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank, and merge them into the saved model; 0 trains every weight."""
    keep_adapter: bool = False
    """Save the LoRA adapter by itself, unmerged."""
    gradient_checkpointing: bool = False
    """Save memory by computing activations twice."""
    save_steps: int = 500
    """Updates between the checkpoints that a stopped run resumes from."""
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"epochs": 1, "batch_size": 1, "accumulation_steps": 1, "max_length": 2, "save_steps": 1}
        for name, bound in (least | dict.fromkeys(["weight_decay", "max_grad_norm", "lora_rank", "seed"], 0)).items():
            value = getattr(self, name)
            require(
                value is None or bound <= value < 2**32, f"{name} must be at least {bound}, and below 2³², not {value}"
            )
        require(0 < self.learning_rate < math.inf, f"learning_rate must be above 0, not {self.learning_rate}")
        require(self.lora_rank or not self.keep_adapter, "keep_adapter needs a lora_rank")
        require(0 <= self.warmup < 1, f"warmup must be at least 0 and below 1, not {self.warmup}")
        require(self.precision in get_args(Precision), f"precision must be auto, fp32 or bf16, not {self.precision!r}")
