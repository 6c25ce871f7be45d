"""Spans found by a token-classification model."""

from collections.abc import Sequence

import transformers

from mechmask import cpu
from mechmask.data.protection import Entity
from mechmask.errors import require
from mechmask.storage.checkpoints import explained, pick_device, quietly
from mechmask.terminal.progress import track


def find_entities(model: str, texts: Sequence[str]) -> list[list[Entity]]:
    """Whole words only, so that no piece of a name is left out. Long texts are read in overlapping windows."""
    with explained(model), quietly():
        saved_as = (transformers.AutoConfig.from_pretrained(model, trust_remote_code=False).architectures or ["?"])[0]
        require(saved_as.endswith("ForTokenClassification"), f"model {model} is a {saved_as}, not a token classifier")
        tagger = transformers.pipeline(
            "token-classification", model, aggregation_strategy="first", device=pick_device(), trust_remote_code=False
        )
    length = min(tagger.tokenizer.model_max_length, tagger.model.config.max_position_embeddings)
    tagger.tokenizer.model_max_length = length
    found = []
    for text in track(texts, "Finding entities"):
        with cpu.fast_kernels():
            entities = tagger(text, stride=length // 4)
        found.append([Entity(int(e["start"]), int(e["end"]), e["entity_group"]) for e in entities])
    return found
