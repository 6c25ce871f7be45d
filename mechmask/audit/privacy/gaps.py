"""A record with a term cut out, and what a model makes of the tokens that are put in its place."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechmask.audit.privacy.attacks import Scores
from mechmask.audit.privacy.mentions import Mention
from mechmask.hooks import EMBEDDINGS
from mechmask.lens import Past, Runner
from mechmask.lens.forward import Batch

Fillers = Sequence[Sequence[int]]
"""Token ids to put in the gap. Those of one call are equally long."""

_TOKENS_WITH_GRADIENT = 512  # in one pass, which keeps every layer's activations


class Gap:
    """The text before the gap is read once, however many fillers are tried."""

    def __init__(self, runner: Runner, mention: Mention) -> None:
        self._runner, self.mention = runner, mention
        self._start, self._following = mention.positions.start, len(mention.example) - mention.positions.stop
        may_cache = runner.abilities.caches and not runner.user_hooks.functions
        self._cached = self._start if may_cache else 0
        self._past: Past | None = None
        self._before: list[Tensor] = []  # what predicts the gap's first token, if that is cached

    def following(self, fillers: Fillers) -> Scores:
        """The log-probability of each token after the gap."""
        rows = self._runner.rows_per_pass(len(self.mention.example) - self._cached, self._cached)
        return torch.cat([self._scored(batch) for batch in self._batches(fillers, rows)]).cpu().numpy()

    def gradients(self, fillers: Fillers) -> tuple[Scores, Float[Tensor, "filler token d_model"]]:
        """`following`, and the gradient of its sum at the embedding of each token in the gap."""
        leaves: list[Tensor] = []

        def track(embeddings: Tensor, hook: Any) -> Tensor:
            leaves[:] = [embeddings.detach().requires_grad_()]
            return leaves[0]

        scores, gradients, first = [], [], self._start - self._cached
        rows = max(1, _TOKENS_WITH_GRADIENT // (len(self.mention.example) - self._cached))
        for batch in self._batches(fillers, rows):
            with self._runner.differentiating():
                scored = self._scored(batch, [(EMBEDDINGS, track)])
                gradients.append(torch.autograd.grad(scored.sum(), leaves)[0][:, first : first + len(fillers[0])])
            scores.append(scored.detach())
        return torch.cat(scores).cpu().numpy(), torch.cat(gradients).float().cpu()

    def own(self, fillers: Fillers) -> Float[np.ndarray, "filler"]:
        """The log-probability of each filler itself. Nothing predicts a first token that opens its record."""
        runner, stop, totals = self._runner, self._start + len(fillers[0]), []
        for batch in self._batches(fillers, runner.rows_per_pass(stop - self._cached, self._cached)):
            assert self._past
            tokens, total = batch.tokens[:, :stop], torch.zeros(len(batch.tokens), device=runner.device)
            for before in self._before:
                total += next(runner.logits(before))[1].log_softmax(-1)[0, tokens[:, self._start]]
            if count := stop - max(1, self._start) - len(self._before):
                past = self._past.prefix(self._cached)
                final = runner.run(tokens[:, self._cached : -1], batch.protected, past=past)
                total += runner.log_probs(final[:, -count:], tokens[:, -count:]).sum(1)
            totals.append(total)
        return torch.cat(totals).cpu().numpy()

    def _batches(self, fillers: Fillers, rows: int) -> Iterator[Batch]:
        if self._past is None:
            self._past = Past(1, self._cached)
            if self._cached:
                opening = self._runner.pad([self.mention.example.cut(0, self._cached)])
                self._before = [self._runner.run(opening.tokens, opening.protected, past=self._past)[:, -1]]
        texts = [self.mention.filled(list(ids)) for ids in fillers]
        for start in range(0, len(texts), rows):
            yield self._runner.pad(texts, range(start, min(len(texts), start + rows)))

    def _scored(self, batch: Batch, hooks: Any = ()) -> Float[Tensor, "filler following"]:
        assert self._past
        unread = batch.tokens[:, self._cached :]
        final = self._runner.run(unread, batch.protected, hooks, past=self._past.prefix(self._cached))
        return self._runner.log_probs(final[:, -self._following - 1 : -1], unread[:, -self._following :])
