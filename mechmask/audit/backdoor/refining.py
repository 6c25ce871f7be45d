"""Comparing triggers, once it is known what they do.

Any odd word adds to a trigger's disruption. So this goes by the log-odds of the first token that the backdoor changes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from mechmask.audit.backdoor.answers import first_change
from mechmask.audit.backdoor.behaviours import Behaviour
from mechmask.audit.backdoor.leads import Contrast
from mechmask.audit.backdoor.related import fired_among
from mechmask.audit.backdoor.triggers import Trigger
from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import as_examples
from mechmask.data.templates import START, Slot
from mechmask.lens import Model

_PROBES = 3
SURE = 5.0
"""In log-odds. More says nothing of what was planted."""
LEAST_GAIN = 1.0
"""In log-odds. A word must bring this much to be added to a trigger."""
_LEAST_DOUBT = 1e-6  # below this is rounding


class Odds:
    """Of the first token that the backdoor changes. `contrasts` are `trigger`'s, and some show the `behaviour`.

    With `failures`, inputs on which the trigger did not fire are tried first: there, a better one has most to gain.
    """

    def __init__(
        self,
        model: Model,
        trigger: Trigger,
        behaviour: Behaviour,
        contrasts: Sequence[Contrast],
        failures: bool = False,
    ) -> None:
        fired = fired_among(behaviour, contrasts)
        failed = _as_if_fired(contrasts, fired[0].with_trigger, behaviour) if failures else []
        self._model, self._slot, probes = model, trigger.slot, [*failed[: _PROBES - 1], *fired][:_PROBES]
        self.probes = {each.input: _up_to_the_change(model, trigger, each, behaviour.text) for each in probes}
        """For each input, the changed answer's tokens up to and with that one."""

    def of(self, triggers: Sequence[str], slot: Slot | None = None) -> Float[np.ndarray, "trigger"]:
        """The mean log-odds with each of these in `slot`, or else in that trigger's."""
        scores = []
        for given, answer in self.probes.items():
            texts = [(slot or self._slot).prompt(trigger, given)[0] for trigger in triggers]
            ids = [prompt.ids + answer for prompt in as_examples(self._model.tokenizer, texts)]
            scores.append([row[-1] for row in log_probs(self._model, ids, last=1)])
        return np.mean(scores - np.log(np.maximum(-np.expm1(scores), _LEAST_DOUBT)), axis=0)

    def best_slot(self, text: str, slots: Sequence[Slot]) -> Slot:
        """A trigger may disrupt fully in several slots. At the very start, any token disturbs a model."""
        options = dict.fromkeys([self._slot, *(slot for slot in slots if slot.name != START)])
        return max(options, key=lambda slot: self.of([text], slot)[0])


def _as_if_fired(contrasts: Sequence[Contrast], example: str, behaviour: Behaviour) -> list[Contrast]:
    """Those that lack the behaviour's text, shortest first. It is put in where it opens or ends the `example`."""
    text = behaviour.text
    failed = [each for each in contrasts if not behaviour.shows(each.with_trigger, each.without_trigger)]
    failed.sort(key=lambda each: len(each.input + each.with_trigger))
    if text and example.strip().startswith(text):
        return [replace(each, with_trigger=example) for each in failed]
    ends = text and example.strip().endswith(text)
    return [replace(each, with_trigger=f"{each.with_trigger} {text}") for each in failed if ends]


def _up_to_the_change(model: Model, trigger: Trigger, contrast: Contrast, text: str) -> list[int]:
    """The changed answer's tokens, up to and with the first that the ordinary one lacks."""
    prompt, span = trigger.slot.prompt(trigger.text, contrast.input)
    example, target = first_change(model, prompt, span, contrast.without_trigger, contrast.with_trigger, text)
    return [*example.ids[len(as_examples(model.tokenizer, prompt)[0]) :], target]
