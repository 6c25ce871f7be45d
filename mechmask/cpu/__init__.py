"""Every speed-up that is particular to the CPU, and every private operator of torch.

The rest of mechmask uses only the names in `__all__`. None of them changes an answer by more than rounding.
`python -m benchmarks.tricks` times each alone. One that saves under a tenth of its job is not worth its code.
"""

from mechmask.cpu.inference import fast_kernels, frozen_kernels, laid_out
from mechmask.cpu.memory import floats_per_tensor, release_memory
from mechmask.cpu.products import has_bf16, linear
from mechmask.cpu.training import can_score_fast, fast_scoring, linear_layers, widened_layers

__all__ = [
    "can_score_fast",
    "fast_kernels",
    "fast_scoring",
    "floats_per_tensor",
    "frozen_kernels",
    "has_bf16",
    "laid_out",
    "linear",
    "linear_layers",
    "release_memory",
    "widened_layers",
]
