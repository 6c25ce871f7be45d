"""Made-up names that a model does not already know."""

import math
from itertools import islice

from mechmask.behavior.scoring import log_probs
from mechmask.data.encoding import encode
from mechmask.data.synthetic.names import made_up_names
from mechmask.data.terms import fold
from mechmask.errors import require
from mechmask.lens import Model

MOST_LIKELY = 1e-6


def improbable_names(model: Model, count: int, seed: int = 0) -> list[str]:
    """Names whose last part has a probability below one in a million after the first, and lies in no other."""
    candidates = list(islice(made_up_names(seed), count + count // 2 + 4))
    examples = [encode(model.tokenizer, name, protect=[name.split()[-1]]) for name in candidates]
    lasts = [fold(name.split()[-1]) for name in candidates]
    names = [
        example.text
        for example, scores, last in zip(examples, log_probs(model, examples), lasts, strict=True)
        if scores[example.protected_positions].sum() < math.log(MOST_LIKELY)
        and sum(last in other for other in lasts) == 1
    ]
    require(len(names) >= count, "this model already knows the generated names; choose another seed")
    return names[:count]
