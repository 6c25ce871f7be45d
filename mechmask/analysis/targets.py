"""What a trace measures: its target's tokens, and the metric that turns their log-probabilities into one number."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
import regex
from jaxtyping import Float

from mechmask.data.encoding import Example, continuations, encode
from mechmask.errors import require
from mechmask.lens.places import whole_numbers

Target = str | Sequence[int]
Metric = Literal["probability", "log_probability", "logit_difference"]

# The end of a prompt and the start of a target between which a space usually stands. Scripts without case, such as
# Chinese, mostly have none.
_LACKS_SPACE = regex.compile(r"[\p{Lu}\p{Ll}\d.,:;!?][\p{Lu}\p{Ll}]|[\p{Ll}]\d")


@dataclass(frozen=True)
class Readout:
    metric: Metric
    targets: list[list[int]]
    """The target, and for a logit difference the one that it is compared with."""

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        prompt: Example,
        target: Target,
        versus: Target | None,
        metric: Metric | None,
        usual: Metric,
    ) -> Self:
        """Without a `metric`, giving `versus` asks for the logit difference, and otherwise the `usual` one is taken."""
        metric = metric or (usual if versus is None else "logit_difference")
        require(metric in get_args(Metric), f"metric must be one of {', '.join(get_args(Metric))}, not {metric!r}")
        if metric == "logit_difference":
            require(versus is not None, "a logit difference needs versus=, the target to compare with")
        else:
            require(versus is None, f'versus= is for metric="logit_difference", not for {metric}')
        targets = [target_ids(tokenizer, prompt, each) for each in (target, versus) if each is not None]
        require(targets[:1] != targets[1:], "versus equals the target, so their difference is always 0")
        return cls(metric, targets)

    @property
    def tokens_read(self) -> int:
        """How many tokens follow the prompt in every run. A target's last token is predicted, and never read."""
        return min(map(len, self.targets)) - 1

    def settings(self, tokenizer: Any) -> dict[str, str]:
        names = dict(
            zip(("target", "versus"), continuations(tokenizer, encode(tokenizer, "a").ids, self.targets), strict=False)
        )
        return {"metric": self.metric, **names}

    def probability(self, log_probs: Float[np.ndarray, "*cell sample target"]) -> Float[np.ndarray, "*cell"]:
        """An estimated log-probability may pass 0."""
        return np.exp(np.minimum(log_probs[..., 0], 0)).mean(-1)

    def score(self, log_probs: Float[np.ndarray, "*cell sample target"]) -> Float[np.ndarray, "*cell"]:
        """The metric's mean over the samples. Between single tokens, log-probabilities differ as the logits do."""
        if self.metric == "probability":
            return self.probability(log_probs)
        if self.metric == "log_probability":
            return np.minimum(log_probs[..., 0], 0).mean(-1)
        return (log_probs[..., 0] - log_probs[..., 1]).mean(-1)


def target_ids(tokenizer: Any, prompt: Example, target: Target) -> list[int]:
    """The tokens that `target` gets after `prompt`. Alone, a SentencePiece tokenizer would give it an extra space."""
    require(not hasattr(target, "__len__") or len(target), "the target is empty")
    if not isinstance(target, str):
        return (
            target.ids[target.has_bos :]
            if isinstance(target, Example)
            else whole_numbers(target, "a target's token ids")
        )
    text = prompt.text or tokenizer.decode(prompt.ids)
    if _LACKS_SPACE.fullmatch(text[-1:] + target[0]):
        _warn("the target has no leading space, so it continues the prompt's last word; a new word needs its space")
    elif text.endswith(" ") and not target[0].isspace():
        _warn("the prompt ends in a space, which most tokenizers join to the next word; move it to the target's start")
    # Where the target would merge with the prompt's last token, it is tokenized as it follows a line break.
    for before in (text, "\n"):
        alone, together = encode(tokenizer, before).ids, encode(tokenizer, before + target).ids
        if together[: len(alone)] == alone and len(together) > len(alone):
            return together[len(alone) :]
    ids = encode(tokenizer, target, bos=False).ids
    require(ids, "the target is empty once it is tokenized")
    return ids


def one_for_each(target: Target | Sequence[Target] | None, count: int) -> list[Any]:
    """A text or a list of token ids is one target for all examples. Any other list has a target for each."""
    if target is None or isinstance(target, str) or all(isinstance(each, int | np.integer) for each in target):
        return [target] * count
    require(len(target) == count, f"{count} examples need as many targets, not {len(target)}")
    return list(target)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
