"""Spans found by a token-classification model."""

from collections.abc import Sequence

import transformers

from mechmask import cpu
from mechmask.data.kinds import kind_of_label
from mechmask.data.spans import Occurrence
from mechmask.data.terms import cuts_word
from mechmask.errors import require
from mechmask.storage.checkpoints import explained, quietly
from mechmask.storage.loading import pick_device
from mechmask.terminal.progress import track


def find_entities(model: str, texts: Sequence[str]) -> list[list[Occurrence]]:
    """A word is found if any of its tokens is. Long texts are read in overlapping windows.

    The pipeline's own ways to label whole words take a bracket or a line break for a word's first token.
    """
    with explained(model), quietly():
        saved_as = (transformers.AutoConfig.from_pretrained(model, trust_remote_code=False).architectures or ["?"])[0]
        require(saved_as.endswith("ForTokenClassification"), f"model {model} is a {saved_as}, not a token classifier")
        tagger = transformers.pipeline(
            "token-classification", model, aggregation_strategy="simple", device=pick_device(), trust_remote_code=False
        )
    # RoBERTa's first two positions are reserved.
    length = min(tagger.tokenizer.model_max_length, tagger.model.config.max_position_embeddings - 2)
    tagger.tokenizer.model_max_length = length
    found = []
    for text in track(texts, "Finding entities"):
        with cpu.fast_kernels():
            entities = tagger(text, stride=length // 4) if text.strip() else []
        labelled = [(int(entity["start"]), int(entity["end"]), entity["entity_group"]) for entity in entities]
        found.append([_whole_words(text, *entity) for entity in labelled if text[entity[0] : entity[1]].strip()])
    return found


def _whole_words(text: str, start: int, end: int, label: str) -> Occurrence:
    written = text[start:end]
    start, end = end - len(written.lstrip()), start + len(written.rstrip())
    while start > 0 and cuts_word(text, start):
        start -= 1
    while cuts_word(text, end):
        end += 1
    return Occurrence(start, end, text[start:end], label, kind_of_label(label))
