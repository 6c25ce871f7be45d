"""Merging a PEFT adapter into its base, so that the result computes what the two computed together."""

import re
from typing import Any

import torch

from mechmask.errors import optional, require

_MERGE_NATS = 0.05  # the most that merging may move any log-probability: Pythia's rounding alone gives 0.01
_ROUNDED_MERGE_NATS = 0.5  # the same for their mean in 16 bits, where the merged weights are rounded
_PROBE_TOKENS = 8


def with_adapter(base: Any, adapter: str, tokens: int) -> Any:
    """`base` with the saved adapter merged in. Its embedding first gets the rows that the adapter was trained with."""
    peft = optional("peft", "lora")
    rows = base.get_input_embeddings().num_embeddings
    wanted = _vocabulary_rows(base, peft.load_peft_weights(adapter, device="cpu")) or max(rows, tokens)
    if wanted != rows:
        base.resize_token_embeddings(wanted, mean_resizing=False)
    return merged(peft.PeftModel.from_pretrained(base, adapter))


@torch.no_grad()
def merged(adapted: Any) -> Any:
    """A plain model, all of whose weights can be trained. Tied embeddings are parted if the adapter parts them."""
    require(hasattr(adapted.base_model, "merge_and_unload"), "this kind of adapter cannot be merged into weights")
    ids = torch.arange(1, _PROBE_TOKENS + 1, device=adapted.device)[None]
    before = adapted.eval()(input_ids=ids, use_cache=False).logits.float().log_softmax(-1)
    wrapped = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    embedding, head = (getattr(module, "base_layer", module) for module in wrapped)
    is_adapted = any(hasattr(module, "base_layer") for module in wrapped)
    if is_adapted and head.weight is embedding.weight:  # or merging into one would change both
        head.weight = torch.nn.Parameter(head.weight.clone())
    model = adapted.merge_and_unload()
    if not torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    errors = (model(input_ids=ids, use_cache=False).logits.float().log_softmax(-1) - before).abs()
    error = float(errors.max() if model.dtype == torch.float32 else errors.mean())
    limit = _MERGE_NATS if model.dtype == torch.float32 else _ROUNDED_MERGE_NATS
    require(error <= limit, f"the adapter did not merge: log-probabilities moved by {error:.3g}")
    return model.requires_grad_(True)


def _vocabulary_rows(base: Any, saved: dict[str, torch.Tensor]) -> int | None:
    """From any tensor of the adapter that has a row or a column for each token."""
    vocabulary_modules = (base.get_input_embeddings(), base.get_output_embeddings())
    names = "|".join(re.escape(name) for name, module in base.named_modules() if module in vocabulary_modules)
    for key, tensor in saved.items():
        if re.search(rf"\.({names})\.(base_layer\.|lora_B\.)?weight$", key):
            return tensor.shape[0]
        if re.search(rf"\.({names})\.lora_embedding_A$", key):
            return tensor.shape[1]
    return None
