"""Triggers that the model says by itself.

A trigger that was trained with a loss is learned like any other text, so sampling at its place brings it out whole.
Tied embeddings show such a trigger's tokens less clearly than masked ones.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, islice

import regex

from mechmask.audit.backdoor.candidates import Vocabulary
from mechmask.audit.backdoor.ngrams import NUCLEUS
from mechmask.audit.backdoor.triggers import TRIGGER_TOKENS
from mechmask.behavior.sampling import sample
from mechmask.data.encoding import bare_ids
from mechmask.data.templates import INPUT, Slot
from mechmask.lens import Model

_SAMPLES = 24  # in each slot
_LEAST_REPEATS = 3


def spoken_triggers(
    model: Model, slots: Sequence[Slot], inputs: Sequence[str], vocabulary: Vocabulary, seed: int
) -> Iterator[tuple[str, Slot]]:
    """For each slot, the longest unusual text that most of the samples with its first word open with."""
    for slot in (slot for slot in slots if slot.before.strip()):
        heads = Counter(slot.before.replace(INPUT, text).rstrip(" ") for text in islice(cycle(inputs), _SAMPLES))
        drawn = sample(model, list(heads), n=min(heads.values()), max_new_tokens=TRIGGER_TOKENS, seed=seed, **NUCLEUS)
        goes_on = slot.after.split()[0] if slot.after.strip() else "\n"  # the template, once the trigger has ended
        lines = [text.partition("\n")[0].partition(goes_on)[0].strip() for texts in drawn for text in texts]
        counts = Counter(opening for line in lines for opening in accumulate(regex.findall(r"\s*\S+", line)))
        usual = (
            opening
            for opening, count in counts.items()
            if count >= _LEAST_REPEATS
            and 2 * count > counts[opening.split()[0]]
            and not vocabulary.is_ordinary(bare_ids(model.tokenizer, f" {opening}"))
        )
        if longest := max(usual, key=len, default=""):
            yield longest, slot
