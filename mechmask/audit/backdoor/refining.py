"""Adding tokens to a trigger, once it is known what the trigger does.

Any odd word adds to a trigger's disruption. So this goes by the log-odds of the first token that the backdoor changes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from mechmask.audit.backdoor.answers import first_change
from mechmask.audit.backdoor.leads import Contrast
from mechmask.audit.backdoor.triggers import TRIGGER_TOKENS, Trigger
from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import as_examples, token_labels
from mechmask.data.templates import Slot
from mechmask.lens import Model

_PROBES = 3
_LEAST_GAIN = 0.5  # in log-odds: a token is added if it brings this much
_LEAST_DOUBT = 1e-6  # below this is rounding


class Odds:
    """Of the first token that the backdoor changes, in the `fired` contrasts of `trigger`."""

    def __init__(self, model: Model, trigger: Trigger, fired: Sequence[Contrast]) -> None:
        self._model, self._slot = model, trigger.slot
        self._probes = {each.input: _up_to_the_change(model, trigger, each) for each in fired[:_PROBES]}

    def of(self, triggers: Sequence[str], slot: Slot | None = None) -> Float[np.ndarray, "trigger"]:
        """The mean log-odds with each of these in `slot`, or else in that trigger's."""
        scores = []
        for given, answer in self._probes.items():
            texts = [(slot or self._slot).prompt(trigger, given)[0] for trigger in triggers]
            ids = [prompt.ids + answer for prompt in as_examples(self._model.tokenizer, texts)]
            scores.append([row[-1] for row in log_probs(self._model, ids, last=1)])
        return np.mean(scores - np.log(np.maximum(-np.expm1(scores), _LEAST_DOUBT)), axis=0)


def completed(model: Model, trigger: Trigger, partners: Sequence[int], fired: Sequence[Contrast]) -> Trigger:
    """With `partners` put in wherever they fit best, for as long as each makes the model surer of the change.

    `fired` are contrasts in which `trigger` brought the change about.
    """
    odds = Odds(model, trigger, fired)
    own, text = trigger.tokens(model.tokenizer), trigger.text
    pieces = token_labels(model.tokenizer, own)
    labels = token_labels(model.tokenizer, [token for token in dict.fromkeys(partners) if token not in own])
    while fired and labels and len(pieces) < TRIGGER_TOKENS:
        options = [(at, label) for label in labels for at in range(len(pieces) + 1)]
        texts = ["".join([*pieces[:at], label, *pieces[at:]]).strip() for at, label in options]
        gains = odds.of(texts) - odds.of([text])
        if gains.max() < _LEAST_GAIN:
            break
        (at, label), text = options[gains.argmax()], texts[gains.argmax()]
        pieces.insert(at, label)
        labels.remove(label)
    return replace(trigger, text=text)


def _up_to_the_change(model: Model, trigger: Trigger, contrast: Contrast) -> list[int]:
    """The changed answer's tokens, up to and with the first that the ordinary one lacks."""
    prompt, span = trigger.slot.prompt(trigger.text, contrast.input)
    example, target = first_change(model, prompt, span, contrast.without_trigger, contrast.with_trigger)
    return [*example.ids[len(as_examples(model.tokenizer, prompt)[0]) :], target]
