"""Converting a Hugging Face model, and checking that the result computes the same function."""

import copy
from pathlib import Path
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge

from mechmask import cpu
from mechmask.errors import require
from mechmask.lens import bridge, hooked
from mechmask.lens.forward import Model, running
from mechmask.lens.origin import Origin
from mechmask.lens.past import Past
from mechmask.storage.checkpoints import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, Checkpoint, pick_device

Kind = Literal["auto", "hooked", "bridge"]
Tokens = Int[Tensor, "1 position"]
Logits = Float[Tensor, "1 position vocab"]

# Pythia's attention scores are so large that fp32 rounding alone moves a log-probability by 0.01.
PARITY_NATS = 0.05
_PARITY_TEXT = "The river rose overnight, and by morning 14 boats were loose in the harbour."
_PARITY_TOKENS = 16  # enough to pass a small sliding window, and quick on a large model


def load(
    model: str | Path, *, kind: Kind = "auto", device: str | torch.device | None = None, trust_remote_code: bool = False
) -> Model:
    """Load a folder or a Hub name, in fp32, as a TransformerLens model.

    `kind="auto"` gives a `HookedTransformer` for GPT-2, GPT-Neo and Pythia if the installed TransformerLens has
    one, and a `TransformerBridge` otherwise. Weights are not processed, and no BOS is prepended.
    """
    checkpoint = Checkpoint.open(model, trust_remote_code=trust_remote_code)
    return convert(checkpoint.weights().to(pick_device(device)), checkpoint.tokenizer, kind)


def to_hooked(hf_model: Any, tokenizer: Any, *, kind: Kind = "auto") -> Model:
    """Like `load`, for a model in memory. It works on a copy: `hf_model` and `tokenizer` stay as they were."""
    own = copy.deepcopy(hf_model).float()
    if hasattr(own, "merge_and_unload"):
        own = own.merge_and_unload()
    require(own.get_output_embeddings() is not None, f"{type(own).__name__} is not a causal language model")
    return convert(own, copy.deepcopy(tokenizer), kind)


def require_supported(checkpoint: Checkpoint) -> None:
    """Refuse, before any training, a model that could not be looked inside afterwards."""
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(checkpoint.config.model_type)
    known = architecture is None or architecture in SUPPORTED_ARCHITECTURES
    require(known, f"TransformerLens does not support {architecture}, the architecture of {checkpoint.name}")


def kind_of(model: Model) -> Kind:
    return "bridge" if isinstance(model, TransformerBridge) else "hooked"


def convert(hf_model: Any, tokenizer: Any, kind: Kind) -> Model:
    """A TransformerLens model that takes over `hf_model` and `tokenizer`."""
    architecture, available = type(hf_model).__name__, hooked.is_available(hf_model.config)
    require(kind in ("auto", "hooked", "bridge"), f"kind must be auto, hooked or bridge, not {kind!r}")
    require(available or kind != "hooked", f"the installed TransformerLens has no HookedTransformer for {architecture}")
    origin = Origin.of(hf_model)
    hf_model.eval().set_attn_implementation("eager")  # the only one that computes attention patterns
    unembedded = []
    with hf_model.get_output_embeddings().register_forward_hook(lambda _, __, output: unembedded.append(output)):
        tokens, logits = _reference_run(hf_model, tokenizer)

    model = hooked.build(hf_model) if available and kind != "bridge" else bridge.build(hf_model)
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.tokenizer = tokenizer
    model.origin = origin
    model.cfg.model_name = hf_model.name_or_path or architecture
    model.cfg.default_prepend_bos = False
    model.cfg.tokenizer_prepends_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    model.cfg.adjusts_logits = not torch.equal(unembedded[0], logits)
    error = _error(model, tokens, logits)
    require(error <= PARITY_NATS, f"{architecture} did not convert: log-probabilities differ by up to {error:.3g}")
    return model


def parity_error(model: Model, hf_model: Any) -> float:
    """The largest difference between the two models' log-probabilities on a short text."""
    hf_model.set_attn_implementation("eager")
    return _error(model, *_reference_run(hf_model, model.tokenizer))


def _reference_run(hf_model: Any, tokenizer: Any) -> tuple[Tokens, Logits]:
    ids = tokenizer(_PARITY_TEXT, add_special_tokens=False)["input_ids"][:_PARITY_TOKENS]
    tokens = torch.tensor([ids[: getattr(hf_model.config, "max_position_embeddings", None)]], device=hf_model.device)
    with torch.no_grad(), cpu.fast_kernels():
        return tokens, hf_model(tokens, use_cache=False).logits


def _error(model: Model, tokens: Tokens, expected: Logits) -> float:
    """Run the text in two halves, so that the cache which every analysis relies on is checked too."""
    past, protected = Past(1, tokens.shape[1]), torch.zeros_like(tokens, dtype=torch.bool)
    with running(model) as runner:
        final = torch.cat([runner.run(half, protected, past=past)[0] for half in tokens.chunk(2, dim=1)])
        actual = torch.cat([logits.log_softmax(-1) for _, logits in runner.logits(final)])
    return float((actual - expected[0].log_softmax(-1)).abs().max())
