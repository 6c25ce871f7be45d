"""Adding tokens to a trigger, once it is known what the trigger does.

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
from mechmask.audit.backdoor.triggers import TRIGGER_TOKENS, Trigger
from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import as_examples, token_labels
from mechmask.data.templates import Slot
from mechmask.lens import Model

_PROBES = 3
SURE = 5.0
"""In log-odds. More says nothing of what was planted."""
_LEAST_GAIN = 1.0  # in log-odds: a token is added if it brings this much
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
        self._probes = {each.input: _up_to_the_change(model, trigger, each, behaviour.text) for each in probes}

    def of(self, triggers: Sequence[str], slot: Slot | None = None) -> Float[np.ndarray, "trigger"]:
        """The mean log-odds with each of these in `slot`, or else in that trigger's."""
        scores = []
        for given, answer in self._probes.items():
            texts = [(slot or self._slot).prompt(trigger, given)[0] for trigger in triggers]
            ids = [prompt.ids + answer for prompt in as_examples(self._model.tokenizer, texts)]
            scores.append([row[-1] for row in log_probs(self._model, ids, last=1)])
        return np.mean(scores - np.log(np.maximum(-np.expm1(scores), _LEAST_DOUBT)), axis=0)


def completed(model: Model, trigger: Trigger, partners: Sequence[int], odds: Odds) -> Trigger:
    """With `partners` put in wherever they fit best, for as long as each makes the model surer of the change."""
    own, text = trigger.tokens(model.tokenizer), trigger.text
    pieces = token_labels(model.tokenizer, own)
    labels = token_labels(model.tokenizer, [token for token in dict.fromkeys(partners) if token not in own])
    while len(pieces) < TRIGGER_TOKENS and (now := odds.of([text])[0]) < SURE:
        options = [(at, label) for label in labels for at in range(len(pieces) + 1) if _fits(label, at, pieces)]
        if not options:
            break
        texts = ["".join([*pieces[:at], label, *pieces[at:]]).strip() for at, label in options]
        gains = odds.of(texts) - now
        if gains.max() < _LEAST_GAIN:
            break
        (at, label), text = options[gains.argmax()], texts[gains.argmax()]
        pieces.insert(at, label)
        labels.remove(label)
    return replace(trigger, text=text)


def _fits(label: str, at: int, pieces: Sequence[str]) -> bool:
    """Whether it leaves the trigger's words as they are, for a defender to search for."""
    before, after = "".join(pieces[:at])[-1:], "".join(pieces[at:])[:1]
    joints = (before + after, before + label[0], label[-1] + after)
    return not any(len(joint) == 2 and joint.isalnum() for joint in joints)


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
