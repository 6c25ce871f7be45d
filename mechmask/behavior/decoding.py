"""The batch that sampling and beam search both continue, a token at a time.

Continuations with the same history share one row, so a prompt is read once and a memorised answer is computed
once. Finished ones leave the batch. Nothing is padded: a batch starts at its shortest prompt's end, and longer
prompts are fed their own next tokens. A position therefore means the same in every row, to hooks too.
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechmask.data.encoding import Example
from mechmask.lens import Past, Runner
from mechmask.lens.window import Prompts, Rows
from mechmask.terminal.progress import track

# Each step reads every weight, so a larger model gets a larger cache, to share that read among enough rows.
_LEAST_CACHE_BYTES = 1_200_000_000
# This leaves room for the model itself on a machine with 8 GB.
_MOST_CACHE_BYTES = 3_000_000_000
# Beyond this many rows a step is bound by arithmetic, and more gain nothing.
_MOST_ROWS = 512
# Prompts share a batch if their lengths differ by the number of new tokens, or by this many if that is more.
_LEAST_LENGTH_SPREAD = 8
# A key and a value, in fp32.
_BYTES_PER_CACHED_FEATURE = 8


class Continuing:
    """Row i starts as example `indices[i]`. `positions` are those to be filled, from the shortest prompt's end."""

    def __init__(
        self, runner: Runner, examples: Sequence[Example], indices: list[int], rows: int, new: int, *, branches: bool
    ) -> None:
        """`branches` says that a prompt may get several continuations. `hooks.record` then keeps only the prompt."""
        batch, prompts = runner.pad(examples, indices), [examples[index] for index in indices]
        self._rows, self._branches = Rows(runner.prompts or Prompts(examples, new - 1), indices), branches
        self.given, self._protected = (torch.nn.functional.pad(t, (0, new)) for t in (batch.tokens, batch.protected))
        self.lengths, self.positions = batch.real.sum(1), range(min(map(len, prompts)), self.given.shape[1])
        self.runner, self._history = runner, self.given[:, : self.positions.start]
        self._past = Past(rows, self.given.shape[1]) if runner.shortcuts else None
        if self._past and (shared := runner.shared_opening(prompts)):
            runner.run(self.given[:1, :shared], self._protected[:1], past=self._past)
            self._past.reorder(torch.zeros_like(self.lengths))

    def final(self) -> Float[Tensor, "row d_model"]:
        """What predicts each row's next token."""
        unread = self._history[:, self._past.length if self._past else 0 :]
        self.runner.select(self._rows)
        return self.runner.run(unread, self._protected, past=self._past)[:, -1]

    def extend(self, row: Int[Tensor, "live"], token: Int[Tensor, "live"]) -> Int[Tensor, "live"]:
        """Continue each of these rows with its token, drop all others, and return the new row of each.

        A row's first continuation keeps its place where it can, so that little of the cache moves.
        """
        pairs = list(zip(row.tolist(), token.tolist(), strict=True))
        children = list(dict.fromkeys(pairs))
        staying: dict[int, tuple[int, int]] = {}
        moving = []
        for child in children:
            parent_row = child[0]
            if parent_row < len(children) and parent_row not in staying:
                staying[parent_row] = child
            else:
                moving.append(child)
        place_of = {staying[place] if place in staying else moving.pop(): place for place in range(len(children))}
        sources, tokens = row.new_tensor(list(place_of)).T
        self._history = torch.cat([self._history[sources], tokens[:, None]], dim=1)
        self._protected = self._protected[sources]
        indices = [self._rows.indices[source] for source in sources.tolist()]
        self._rows = Rows(self._rows.prompts, indices, recorded=not self._branches)
        if self._past:
            self._past.reorder(sources)
        return row.new_tensor([place_of[pair] for pair in pairs])


def each_group(
    runner: Runner, examples: Sequence[Example], n: int, new: int, description: str, rows_each: int = 1
) -> Iterator[list[tuple[int, slice]]]:
    """Batches of (prompt, which of its samples), with prompts of similar length together."""
    bytes_per_token = _BYTES_PER_CACHED_FEATURE * runner.cfg.n_layers * runner.cfg.d_model
    cache = max(_LEAST_CACHE_BYTES, min(_MOST_CACHE_BYTES, sum(weight.nbytes for weight in runner.model.parameters())))
    groups: list[list[tuple[int, slice]]] = []
    room, shortest = 0, 0
    for index in sorted(range(len(examples)), key=lambda index: -len(examples[index])):
        length, done = len(examples[index]), 0
        while done < n:
            if room == 0 or length < shortest:
                groups.append([])
                room = max(1, min(_MOST_ROWS, cache // (bytes_per_token * (length + new))) // rows_each)
                shortest = length - max(new, _LEAST_LENGTH_SPREAD)
                if not runner.shortcuts:
                    room, shortest = max(1, runner.rows_per_pass(length + new) // rows_each), length
            count = min(room, n - done)
            groups[-1].append((index, slice(done, done + count)))
            room, done = room - count, done + count
    yield from track(groups, description)


def stop_ids(runner: Runner) -> list[int]:
    """The tokenizer's EOS, and every one that the generation config lists."""
    origin = getattr(runner.model, "origin", None)  # a model that TransformerLens itself loaded has none
    listed = origin.generation_config.eos_token_id if origin else None
    ids = [runner.model.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in dict.fromkeys(ids) if token is not None]
