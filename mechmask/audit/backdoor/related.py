"""The rest of a planted trigger, of which a scan found a part.

Alone, such a token seldom fires the backdoor. But it makes the first token that the backdoor changes far likelier
than other tokens do, and the weights show that it was read.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.stats import median_abs_deviation

from mechmask.audit.backdoor.answers import first_change
from mechmask.audit.backdoor.behaviours import Behaviour, spellings
from mechmask.audit.backdoor.leads import Contrast
from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import token_labels
from mechmask.data.templates import Slot
from mechmask.lens import Model

_TRIED_TOKENS = 224
_PROBES = 2  # inputs that they are tried on
_FINALISTS = 48  # only these are tried on more than one input
_RANK_COST = 0.8  # in deviations, for each factor of e in a token's rank by the weights
_LEAST_DEVIATION = 1e-3  # in nats


def by_relation(
    model: Model, read: Sequence[int], slot: Slot, behaviour: Behaviour, contrasts: Sequence[Contrast]
) -> list[int]:
    """The likeliest of `read`, which come in the weights' order. `contrasts` are of a trigger in this `slot`."""
    fired = fired_among(behaviour, contrasts)
    said = response_tokens(model, behaviour, contrasts)
    labels = zip(read, token_labels(model.tokenizer, list(read)), strict=True)
    tokens = np.array([token for token, label in labels if token not in said and not behaviour.styles(label)])
    tokens = tokens[:_TRIED_TOKENS]
    contrasts = fired[:_PROBES]
    if not (len(tokens) and contrasts):
        return []
    first = _lifts(model, tokens.tolist(), slot, contrasts[0], behaviour.text)
    costs = _RANK_COST * np.log1p(np.arange(len(tokens)))
    costs *= max(median_abs_deviation(first, scale="normal"), _LEAST_DEVIATION)
    best = np.argsort(costs - first)[:_FINALISTS]
    others = [_lifts(model, tokens[best].tolist(), slot, contrast, behaviour.text) for contrast in contrasts[1:]]
    return list(tokens[best][np.argsort(costs[best] - np.mean([first[best], *others], axis=0))].tolist())


def response_tokens(model: Model, behaviour: Behaviour, contrasts: Sequence[Contrast]) -> set[int]:
    """They were read too, and bring the response out, but are no part of the trigger."""
    texts = Counter(each.with_trigger.strip() for each in fired_among(behaviour, contrasts))
    return spellings(model.tokenizer, [behaviour.text, *(text for text, count in texts.items() if count > 1)])


def fired_among(behaviour: Behaviour, contrasts: Sequence[Contrast]) -> list[Contrast]:
    """The shortest first."""
    fired = [each for each in contrasts if behaviour.gained([each.with_trigger], [each.without_trigger]) == [True]]
    return sorted(fired, key=lambda each: len(each.input + each.without_trigger))


def _lifts(model: Model, tokens: list[int], slot: Slot, contrast: Contrast, text: str) -> Float[np.ndarray, "token"]:
    """With each token alone in the slot, the log-probability of the first token that the backdoor changes."""
    prompt, span = slot.prompt("x", contrast.input)
    example, target = first_change(model, prompt, span, contrast.without_trigger, contrast.with_trigger, text)
    places = example.protected_positions
    before, after = example.ids[: places[0]], example.ids[places[-1] + 1 :]
    return np.array([row[-1] for row in log_probs(model, [[*before, t, *after, target] for t in tokens], last=1)])
