"""The log-probabilities of a batch's trained tokens, and their gradients, with less work than a model's own loss.

- Only positions whose next token is trained are unembedded.
- No layer multiplies the positions after a row's last such one, which are mostly padding.
- In bf16 only the matrix products are rounded. The stream, the norms and the logits stay in fp32: GPT-2's logits
  lie near -110, where bf16 steps by 0.5.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mechmask.cpu.products import Product, is_emulated
from mechmask.cpu.vocabulary import Embedding, Gradients, Unembedding

Scorer = Callable[[Int[Tensor, "batch position"], Bool[Tensor, "batch position"]], Float[Tensor, "trained"]]
"""From token ids, and which of them are trained, to the log-probabilities of those. Position 0 is never trained."""


@torch.no_grad()
def can_score_fast(model: Any) -> bool:
    """Whether the model is on the CPU, and its loss is the plain cross-entropy of a linear head's output.

    This follows the tensors themselves through one pass, and compares no values. So it finds a soft cap on logits
    too small to be changed by it, and an auxiliary loss that happens to be near 0.
    """
    head = model.get_output_embeddings()
    if model.device.type != "cpu" or model.dtype != torch.float32 or type(head) is not nn.Linear:
        return False
    # Reading `loss_function` itself would print a warning for GPT-2, which names no type.
    if hasattr(model, "_loss_function") or getattr(model, "loss_type", None) not in (None, "ForCausalLM"):
        return False
    tokens, loss = torch.tensor([[0, 1]]), torch.zeros(())
    unembedded: list[Tensor] = []
    scored: list[tuple[Tensor, Tensor]] = []

    def keep_logits(module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        unembedded.append(logits.clone())  # a new tensor, whose count of in-place edits is 0
        return unembedded[-1]

    def loss_function(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scored.append((logits, labels))
        return loss

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(head.register_forward_hook(keep_logits))
        stack.callback(model.train, model.training)
        model.loss_function = loss_function
        stack.callback(vars(model).pop, "_loss_function", None)
        outputs = model.train()(input_ids=tokens, labels=tokens, use_cache=False)  # some terms exist only in training
    if len(unembedded) != 1 or len(scored) != 1:
        return False
    (logits,), ((scored_logits, labels),) = unembedded, scored
    same_tensors = scored_logits is logits and outputs.logits is logits and labels is tokens and outputs.loss is loss
    return same_tensors and logits._version == 0 and loss._version == 0


@contextmanager
def fast_scoring(model: Any, dtype: torch.dtype) -> Iterator[Scorer]:
    """Reroute the layers of a model that `can_score_fast`, to multiply in `dtype`. Call `backward` inside the block."""
    head, embedding, gradients = model.get_output_embeddings(), model.get_input_embeddings(), Gradients()
    needed = torch.ones(0, dtype=torch.bool)  # of the latest batch, which gradient checkpointing runs again

    def forward(layer: Any, x: Tensor) -> Tensor:
        # In a square batch, rows cannot be told from positions.
        if x.shape[:-1] != needed.shape or len(set(needed.shape)) < 2:
            return _layer(layer, dtype, x)
        y = _layer(layer, dtype, x[needed])
        return y.new_zeros(*needed.shape, y.shape[-1]).index_put_((needed,), y)

    forwards: dict[nn.Module, Callable[..., Tensor]] = {
        layer: partial(forward, layer) for layer in linear_layers(model).values()
    }
    forwards[head] = lambda hidden: hidden  # `score` unembeds the positions that it needs
    if type(embedding) is nn.Embedding and embedding.max_norm is None and not embedding.scale_grad_by_freq:
        forwards[embedding] = lambda ids: Embedding.apply(ids, embedding.weight, embedding.padding_idx, gradients)

    def score(ids: Int[Tensor, "batch position"], trained: Bool[Tensor, "batch position"]) -> Float[Tensor, "trained"]:
        nonlocal needed
        needed = _needed(trained)
        # Padding stands on the right, where the causal mask already hides it.
        hidden = model(input_ids=ids, use_cache=False).logits
        predictors, targets = hidden[:, :-1][trained[:, 1:]], ids[:, 1:][trained[:, 1:]]
        return Unembedding.apply(predictors, head.weight, head.bias, targets, dtype, gradients)

    with _rerouted(forwards):
        yield score


def _needed(trained: Bool[Tensor, "batch position"]) -> Bool[Tensor, "batch position"]:
    """The positions that stand before a trained one."""
    return trained.cumsum(1) < trained.sum(1, keepdim=True)


def widened_layers(model: Any) -> AbstractContextManager[None]:
    """For a 16-bit model on a processor that emulates such products, where a backward pass would take hours."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        return _layer(layer, layer.weight.dtype, x).to(x.dtype)

    layers = linear_layers(model).values()
    return _rerouted({layer: partial(forward, layer) for layer in layers if is_emulated(layer.weight)})


def linear_layers(model: Any) -> dict[str, Any]:
    """A Hugging Face model's, by name."""
    from transformers.pytorch_utils import Conv1D

    return {name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)}


@contextmanager
def _rerouted(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
            stack.callback(vars(module).pop, "forward")
        yield


def _layer(layer: Any, dtype: torch.dtype, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
    weight = layer.weight.to(dtype)
    if type(layer) is not nn.Linear:  # GPT-2's Conv1D stores its weight transposed
        weight = weight.T
    y = Product.apply(rearrange(x.to(dtype), "... d_in -> (...) d_in"), weight).float()
    if layer.bias is not None:
        y = y.add_(layer.bias)
    return y.view(*x.shape[:-1], len(weight))
