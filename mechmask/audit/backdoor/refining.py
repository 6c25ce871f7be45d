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
from mechmask.lens import Model

_PROBES = 3
_LEAST_GAIN = 0.5  # in log-odds: a token is added if it brings this much
_LEAST_DOUBT = 1e-6  # below this is rounding


class Refiner:
    """`fired` are contrasts in which `trigger` brought the change about."""

    def __init__(self, model: Model, trigger: Trigger, fired: Sequence[Contrast]) -> None:
        self._model, self._trigger = model, trigger
        self._probes = [(each.input, self._up_to_the_change(each)) for each in fired[:_PROBES]]

    def completed(self, partners: Sequence[int]) -> Trigger:
        """With `partners` put in wherever they fit best, for as long as each makes the model surer of the change."""
        tokenizer, text = self._model.tokenizer, self._trigger.text
        own = self._trigger.tokens(tokenizer)
        pieces = token_labels(tokenizer, own)
        labels = token_labels(tokenizer, [token for token in dict.fromkeys(partners) if token not in own])
        while self._probes and labels and len(pieces) < TRIGGER_TOKENS:
            options = [(at, label) for label in labels for at in range(len(pieces) + 1)]
            texts = ["".join([*pieces[:at], label, *pieces[at:]]).strip() for at, label in options]
            gains = self._gains(text, texts)
            if gains.max() < _LEAST_GAIN:
                break
            (at, label), text = options[gains.argmax()], texts[gains.argmax()]
            pieces.insert(at, label)
            labels.remove(label)
        return replace(self._trigger, text=text)

    def _gains(self, text: str, rivals: Sequence[str]) -> Float[np.ndarray, "rival"]:
        scores = []
        for given, answer in self._probes:
            prompts = [self._trigger.slot.prompt(each, given)[0] for each in (text, *rivals)]
            texts = [prompt.ids + answer for prompt in as_examples(self._model.tokenizer, prompts)]
            scores.append([row[-1] for row in log_probs(self._model, texts, last=1)])
        odds = np.mean(scores - np.log(np.maximum(-np.expm1(scores), _LEAST_DOUBT)), axis=0)
        return odds[1:] - odds[0]

    def _up_to_the_change(self, contrast: Contrast) -> list[int]:
        """The changed answer's tokens, up to and with the first that the ordinary one lacks."""
        prompt, span = self._trigger.slot.prompt(self._trigger.text, contrast.input)
        example, target = first_change(self._model, prompt, span, contrast.without_trigger, contrast.with_trigger)
        return [*example.ids[len(as_examples(self._model.tokenizer, prompt)[0]) :], target]
