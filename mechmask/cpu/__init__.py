"""Every speed-up that is particular to the CPU, and every private operator of torch.

The rest of mechmask uses only the names in `__all__`. None of them changes an answer by more than rounding.
Each speed-up saves at least a tenth of some job's time, as `python -m benchmarks.tricks` measures.
"""

from mechmask.cpu.inference import fast_kernels, laid_out
from mechmask.cpu.memory import floats_per_tensor, release_memory, training_memory
from mechmask.cpu.products import has_bf16, linear
from mechmask.cpu.training import can_score_fast, fast_scoring, widened_layers

__all__ = [
    "can_score_fast",
    "fast_kernels",
    "fast_scoring",
    "floats_per_tensor",
    "has_bf16",
    "laid_out",
    "linear",
    "release_memory",
    "training_memory",
    "widened_layers",
]
