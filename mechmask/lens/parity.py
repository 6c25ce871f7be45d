"""Checking a converted model against its original, and finding which of the runner's shortcuts keep them equal.

TransformerLens wraps over a hundred architectures, and they differ in what they carry from one token or block to the
next. So the shortcuts are tried on each model, in place of a list of architectures that would go out of date.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechmask import cpu
from mechmask.errors import require
from mechmask.lens.forward import Abilities, Model, Runner, architecture_of, running
from mechmask.lens.past import Past

Final = Float[Tensor, "row position d_model"]

# Pythia's attention scores are so large that fp32 rounding alone moves a log-probability by 0.01.
_PARITY_NATS = 0.05
# A model that hardly prefers any token is held to this share of its log-probabilities' spread instead.
_PARITY_SHARE = 0.02
# In 16 bits the order of a sum moves single log-probabilities by whole nats. Their mean may move this many times more.
_ROUNDED_PARITY = 10
# A stream that is put back must give the same result to within this share of its norm.
_SAME_STREAM = 1e-3
# The same in 16 bits.
_SAME_ROUNDED_STREAM = 0.05
_TEXT = "The river rose overnight, and by morning 14 boats were loose in the harbour."
_TOKENS = 16  # enough to pass a small sliding window, and quick on a large model
_PROBE_TOKENS = 4


@dataclass(frozen=True)
class Reference:
    """What the Hugging Face model gives on a short text."""

    tokens: Int[Tensor, "1 position"]
    log_probs: Float[Tensor, "position vocab"]
    adjusts_logits: bool
    """Whether it caps or scales them after unembedding."""
    is_fp32: bool

    @classmethod
    @torch.no_grad()
    def of(cls, hf_model: Any, tokenizer: Any) -> Self:
        ids = tokenizer(_TEXT, add_special_tokens=False)["input_ids"][:_TOKENS]
        limit = getattr(hf_model.config, "max_position_embeddings", None)
        tokens, unembedded = torch.tensor([ids[:limit]], device=hf_model.device), []
        head = hf_model.get_output_embeddings()
        with head.register_forward_hook(lambda _, __, output: unembedded.append(output.clone())), cpu.fast_kernels():
            logits = hf_model(input_ids=tokens, use_cache=False).logits
        adjusts = not torch.equal(unembedded[0], logits)
        return cls(tokens, logits[0].float().log_softmax(-1), adjusts, hf_model.dtype == torch.float32)

    def require_match(self, model: Model, problem: str) -> None:
        with running(model) as runner:
            error = self._error(runner, _run(runner, self.tokens))
        require(error <= self._limit, f"{problem}: log-probabilities differ by {error:.3g}")

    def find_shortcuts(self, model: Model) -> None:
        """Set the model's `Abilities`. A model that is wrong even without shortcuts is refused."""
        model.abilities = Abilities()
        with running(model) as runner:
            caches = _holds(lambda: self._matches_in_halves(runner))
        model.abilities = Abilities(caches)
        if not caches:
            self.require_match(model, f"{architecture_of(model)} did not convert")
        with running(model) as runner:
            tokens = self.tokens[:, :_PROBE_TOKENS]
            joins = _holds(lambda: self._rows_can_join(runner, tokens))
            edits = joins or _holds(lambda: _edits_act(runner, tokens))
        model.abilities = Abilities(caches, joins, edits)

    @property
    def _limit(self) -> float:
        limit = min(_PARITY_NATS, _PARITY_SHARE * float(self.log_probs.std(-1).mean()))
        return limit if self.is_fp32 else _ROUNDED_PARITY * limit

    def _error(self, runner: Runner, final: Final) -> float:
        require(final.shape[:-1] == self.tokens.shape, "this model does not unembed one state for each token")
        errors = (torch.cat([logits.log_softmax(-1) for _, logits in runner.logits(final[0])]) - self.log_probs).abs()
        return float(errors.max() if self.is_fp32 else errors.mean())

    def _matches_in_halves(self, runner: Runner) -> bool:
        """Every layer must use the cache: a convolution or a recurrence would forget the first half."""
        past = Past(1, self.tokens.shape[1])
        final = torch.cat([_run(runner, half, past=past) for half in self.tokens.chunk(2, dim=1)], dim=1)
        return past.layers == runner.cfg.n_layers and self._error(runner, final) <= self._limit

    def _rows_can_join(self, runner: Runner, tokens: Int[Tensor, "1 position"]) -> bool:
        """Whether the stream alone, put twice into a pass over other tokens, brings back the result."""
        seen: dict[str, Tensor] = {}
        names = ["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"]
        recorders = [(name, lambda stream, hook, name=name: seen.update({name: stream.clone()})) for name in names]
        expected = _run(runner, tokens, recorders).float()
        tolerance = (_SAME_STREAM if self.is_fp32 else _SAME_ROUNDED_STREAM) * expected.norm()
        for name in names:
            found = _run(runner, tokens.flip(1), [(name, lambda stream, hook, name=name: seen[name].repeat(2, 1, 1))])
            if len(found) != 2 or (found - expected).norm() > tolerance:
                return False
        return True


def _edits_act(runner: Runner, tokens: Int[Tensor, "1 position"]) -> bool:
    """Whether the stream is shaped [batch, position, d_model], and a change to it or to the embeddings is used."""
    usual = _run(runner, tokens)

    def reverse(stream: Tensor, hook: Any) -> Tensor:
        require(stream.shape[:-1] == tokens.shape, "the stream has other axes")
        return stream.flip(1)

    names = ("hook_embed", "blocks.0.hook_resid_post")
    return not any(torch.equal(usual, _run(runner, tokens, [(name, reverse)])) for name in names)


def _run(runner: Runner, tokens: Int[Tensor, "1 position"], hooks: Any = (), past: Past | None = None) -> Final:
    return runner.run(tokens, torch.zeros_like(tokens, dtype=torch.bool), hooks, past)


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:  # an architecture that cannot take a shortcut may fail in any way
        return False
