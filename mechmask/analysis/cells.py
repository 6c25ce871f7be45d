"""Activation patching, one cell at a time: what `causal_trace` and `patch_between` both compute.

A cell is a layer, a position and perhaps a head. Patching it puts another run's activation there. Running the whole
model for every cell repeats most of the work, so the patcher prunes, exactly:

1. A cell before the first position at which the two runs differ changes nothing, and one in the last block reaches no
   later position. Both leave the target as it was.
2. Patching position t changes nothing before t, so the keys and values of those positions are cached.
3. Patching in a block changes nothing below it, so a cell's rows join the batch there, from the unpatched stream.
4. Only the positions that predict the target are unembedded.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechmask import hooks as hk
from mechmask.data.encoding import Example, as_examples
from mechmask.errors import require
from mechmask.lens import Hook, Past, Runner
from mechmask.lens.window import Rows
from mechmask.terminal.progress import track

Site = Literal["residual", "attention", "mlp", "head"]

_HOOK_NAMES = {"residual": hk.residual, "attention": hk.attention_output, "mlp": hk.mlp_output, "head": hk.head_outputs}
# A pass reads every weight, which on a CPU takes as long as running about this many tokens. So two positions share a
# pass if that runs fewer extra tokens.
_TOKENS_WORTH_A_PASS = 64
# A backward pass keeps the activations of every block, so it takes this many times fewer rows than a forward pass.
_GRADIENT_MEMORY = 6
# Two runs' activations count as equal within this share of their norm, which is rounding.
_ROUNDING = 1e-5


class Cell(NamedTuple):
    layer: int
    position: int
    head: int


@dataclass(frozen=True)
class Patch:
    """What one cell replaces: the activation at `site`, in `window` layers centred on its own."""

    site: Site
    window: int
    layers: int
    """How many the model has."""

    def __post_init__(self) -> None:
        require(self.site in _HOOK_NAMES, f"site must be one of {', '.join(_HOOK_NAMES)}, not {self.site!r}")
        fits = isinstance(self.window, int) and (self.window == 1 or (self.window > 1 and self.site != "residual"))
        require(fits, "window must be 1 for the residual site, else 1 or more")

    @property
    def hook_names(self) -> list[str]:
        return [_HOOK_NAMES[self.site](layer) for layer in range(self.layers)]

    def patched_layers(self, layer: int) -> range:
        return range(max(0, layer - self.window // 2), min(self.layers, layer + (self.window + 1) // 2))

    def first_block(self, layer: int) -> int:
        """The lowest block that must run again. The residual stream is patched as it leaves its block."""
        return layer + 1 if self.site == "residual" else self.patched_layers(layer)[0]


class Text:
    """A prompt, followed by all but the last token of some targets. One pass scores them all."""

    def __init__(self, runner: Runner, rows: Rows, prompt: Example, targets: Sequence[list[int]]) -> None:
        self.runner, self.rows = runner, rows
        whole = runner.pad(as_examples(None, [prompt.ids + target for target in targets]), range(len(targets))).tokens
        self.tokens, self.targets = whole[:1, :-1], whole[:, len(prompt) :]
        self.length = self.tokens.shape[1]
        runner.require_fit(self.length)
        unprotected = [False] * (self.length - len(prompt))
        self.protected = torch.tensor([prompt.protected + unprotected], device=runner.device)

    def log_probs(
        self, hooks: Sequence[Hook], rows: int = 1, past: Past | None = None, *, recorded: bool = False
    ) -> Float[Tensor, "row target"]:
        """Of each whole target. `recorded` lets the user's `hooks.record` keep this pass."""
        self.runner.select(replace(self.rows, recorded=recorded))
        tokens = self.tokens[:, past.length if past else 0 :].expand(rows, -1)
        final = self.runner.run(tokens, self.protected, hooks, past)[:, -self.targets.shape[1] :]
        wanted = self.targets.T.repeat(len(final), 1)
        parts = [
            logits.log_softmax(-1).gather(1, wanted[part]) for part, logits in self.runner.logits(final.flatten(0, 1))
        ]
        by_token = rearrange(torch.cat(parts), "(row token) target -> row token target", row=len(final))
        return by_token.cpu().double().sum(1)


def texts_for(runner: Runner, rows: Rows, prompt: Example, targets: Sequence[list[int]]) -> list[Text]:
    """One text for all targets if they differ only in their last token, as single tokens do; otherwise one for each."""
    return [Text(runner, rows, prompt, list(group)) for _, group in groupby(targets, lambda target: target[:-1])]


def read_source(
    runner: Runner, rows: Rows, prompt: Example, targets: Sequence[list[int]], patch: Patch
) -> tuple[Float[np.ndarray, "target"], dict[str, Float[Tensor, "1 position ..."]]]:
    """The targets' log-probabilities in the run that activations are taken from, and those activations."""
    runner.require_edits()
    first, *others = texts_for(runner, rows, prompt, targets)
    store: dict[str, Tensor] = {}
    recorders = [hk.record(name, store, lambda x: x[:, : len(prompt)].clone()) for name in patch.hook_names]
    log_probs = [first.log_probs(recorders, recorded=rows.recorded), *(text.log_probs([]) for text in others)]
    return torch.cat(log_probs, dim=1)[0].numpy(), store


@dataclass(frozen=True, eq=False)
class _Share:
    """As much of the work as fits in memory at once: one text, under some of the noise samples."""

    text: Text
    samples: slice
    targets: slice

    @property
    def size(self) -> int:
        return self.samples.stop - self.samples.start


class Patcher:
    """Patches `source`, whose positions are those of `prompt`, into a run of `prompt` for each sample of `noise`."""

    def __init__(
        self,
        runner: Runner,
        rows: Rows,
        prompt: Example,
        targets: Sequence[list[int]],
        patch: Patch,
        source: Mapping[str, Float[Tensor, "1 position ..."]],
        noise: Float[Tensor, "sample protected d_model"] | None = None,
        first_difference: int = 0,
    ) -> None:
        self.runner, self.patch = runner, patch
        self.shape = (patch.layers, len(prompt), runner.cfg.n_heads if patch.site == "head" else 1)
        self._prompt, self._noise = prompt, noise
        self._source = {name: activation.to(runner.device) for name, activation in source.items()}
        streams = ["blocks.0.hook_resid_pre", *map(hk.residual, range(patch.layers))]
        self._streams = streams if runner.abilities.joins else []
        self._latest: tuple[_Share, Past, dict[str, Tensor]] | None = None

        samples, done = 1 if noise is None else len(noise), 0
        self._shares = []
        for text in texts_for(runner, rows, prompt, targets):
            step, own = runner.rows_per_pass(text.length), slice(done, done + len(text.targets))
            self._shares += [_Share(text, slice(i, min(i + step, samples)), own) for i in range(0, samples, step)]
            done = own.stop
        self.unpatched: Float[np.ndarray, "sample target"] = np.empty((samples, len(targets)))
        """The targets' log-probabilities with no cell patched."""
        for share in reversed(self._shares):
            self._run_unpatched(share, recorded=rows.recorded and share is self._shares[0])
        # A hook that sees whole texts may carry a later position's change back to an earlier one.
        self._first = first_difference if runner.shortcuts else self._measured_first_difference(first_difference)

    def can_matter(self) -> Bool[np.ndarray, "layer position head"]:
        """The cells that are not known to leave the target as it was."""
        cells = np.zeros(self.shape, dtype=bool)
        cells[:, self._first :] = True
        if self.runner.shortcuts and self.patch.patched_layers(self.patch.layers - 1)[0] == self.patch.layers - 1:
            cells[-1, :-1] = False
        return cells

    def costs(self) -> Int[np.ndarray, "layer position head"]:
        """For each cell, how many times a token must go through a block to compute it exactly."""
        blocks = np.array([self.patch.layers - self.patch.first_block(layer) for layer in range(self.patch.layers)])
        starts = np.array([self._start(position) for position in range(self.shape[1])])
        tokens = sum(share.size * (share.text.length - starts) for share in self._shares)
        return np.broadcast_to(np.outer(blocks, tokens)[..., None], self.shape)

    def exact(self, chosen: Bool[np.ndarray, "layer position head"]) -> Float[np.ndarray, "chosen sample target"]:
        """The targets' log-probabilities with each chosen cell patched, in the order of `array[chosen]`."""
        cells = [Cell(*index) for index in np.argwhere(chosen).tolist()]
        found = np.empty((*self.shape, *self.unpatched.shape))
        work = [(share, batch) for share in self._shares for batch in self._batches(share, cells)]
        for share, batch in track(work, "Tracing"):
            past, streams = self._unpatched_state(share)
            start = self._start(min(cell.position for cell in batch))
            if self.runner.abilities.joins:
                rows, entries = 1, list(self._joins(batch, streams, start))
            else:
                rows, entries = len(batch) * share.size, self._corruption(share.samples, len(batch))
            hooks = [*entries, *self._patches(batch, start, share.size)]
            log_probs = share.text.log_probs(hooks, rows, past.prefix(start))
            for cell, samples in zip(batch, log_probs.split(share.size), strict=True):
                found[cell][share.samples, share.targets] = samples.numpy()
        return found[chosen]

    def estimate(self) -> Float[np.ndarray, "layer position head sample target"]:
        """The same for every cell, to first order: gradient . (source - activation), added to the unpatched value."""
        changes = np.zeros((*self.shape, *self.unpatched.shape))
        start = self._start(self._first)
        for share in self._shares:
            past, _ = self._unpatched_state(share)
            step = max(1, self.runner.rows_per_pass(share.text.length - start, start) // _GRADIENT_MEMORY)
            for first in track(range(share.samples.start, share.samples.stop, step), "Taking gradients"):
                samples = slice(first, min(first + step, share.samples.stop))
                # The samples agree before the first difference, so the first rows' cache serves them all.
                by_layer = self._first_order(share.text, samples, past.prefix(start))
                changes[:, start:, :, samples, share.targets] = by_layer
        in_window = [changes[self.patch.patched_layers(layer)].sum(0) for layer in range(self.patch.layers)]
        return self.unpatched + np.stack(in_window)

    def _first_order(self, text: Text, samples: slice, past: Past) -> np.ndarray:
        """By [layer, position after `past`, head, sample, target]."""
        offsets, differences = [], []

        def watch(name: str) -> Hook:
            def add_offset(activation: Tensor, hook: Any) -> Tensor:
                source = self._source[name][:, past.length :]
                differences.append(source - activation.detach()[:, : source.shape[1]])
                offsets.append(torch.zeros_like(activation, requires_grad=True))
                return activation + offsets[-1]

            return name, add_offset

        by_target = []
        with torch.enable_grad(), _frozen(self.runner.model):
            hooks = [*self._corruption(samples), *map(watch, self.patch.hook_names)]
            for total in text.log_probs(hooks, samples.stop - samples.start, past).sum(0):
                gradients = torch.autograd.grad(total, offsets, retain_graph=True, materialize_grads=True)
                by_target.append(torch.stack([self._dot(*pair) for pair in zip(gradients, differences, strict=True)]))
        return torch.stack(by_target, dim=-1).cpu().double().numpy()

    def _dot(self, gradient: Tensor, difference: Tensor) -> Float[Tensor, "position head sample"]:
        shape = (*difference.shape[:2], self.shape[2], -1)
        gradient, difference = gradient[:, : shape[1]].reshape(shape).float(), difference.reshape(shape).float()
        return einsum(gradient, difference, "sample position head d, sample position head d -> position head sample")

    def _start(self, position: int) -> int:
        return position if self.runner.shortcuts else 0

    def _corruption(self, samples: slice, cells: int = 1) -> list[Hook]:
        return [] if self._noise is None else [hk.add_noise(self._prompt, self._noise[samples].repeat(cells, 1, 1))]

    def _run_unpatched(self, share: _Share, recorded: bool = False) -> tuple[_Share, Past, dict[str, Tensor]]:
        past, streams = Past(share.size, share.text.length), dict[str, Tensor]()
        hooks = [*self._corruption(share.samples), *(hk.record(name, streams) for name in self._streams)]
        self.unpatched[share.samples, share.targets] = share.text.log_probs(hooks, share.size, past, recorded=recorded)
        self._latest = (share, past, streams)
        return self._latest

    def _unpatched_state(self, share: _Share) -> tuple[Past, dict[str, Tensor]]:
        """Its keys and values, and the stream that enters each block. Only one share's are kept at a time."""
        return (self._latest if self._latest and self._latest[0] is share else self._run_unpatched(share))[1:]

    def _measured_first_difference(self, at_latest: int) -> int:
        share, store = self._shares[0], dict[str, Tensor]()
        recorders = [hk.record(name, store, lambda x: x[:, :at_latest].clone()) for name in self._source]
        share.text.log_probs([*self._corruption(share.samples), *recorders], share.size)
        for position in range(at_latest):
            for name, source in self._source.items():
                if (store[name][:, position] - source[:, position]).norm() > _ROUNDING * store[name][
                    :, position
                ].norm():
                    return position
        return at_latest

    def _batches(self, share: _Share, cells: list[Cell]) -> Iterator[list[Cell]]:
        """Cells that run in one pass, each batch in the order in which its rows join."""

        def first_block(cell: Cell) -> int:
            return self.patch.first_block(cell.layer)

        neighbours: list[list[Cell]] = []
        for position, column in groupby(sorted(cells, key=lambda cell: cell.position), lambda cell: cell.position):
            here = list(column)
            tokens_per_position = share.size * sum(1 - first_block(cell) / self.patch.layers for cell in here)
            if neighbours and tokens_per_position * (position - neighbours[-1][0].position) < _TOKENS_WORTH_A_PASS:
                neighbours[-1] += here
            else:
                neighbours.append(here)
        for group in neighbours:
            start = self._start(group[0].position)
            step = max(1, self.runner.rows_per_pass(share.text.length - start, start) // share.size)
            group.sort(key=first_block)
            yield from (group[index : index + step] for index in range(0, len(group), step))

    def _joins(self, cells: list[Cell], streams: dict[str, Tensor], start: int) -> Iterator[Hook]:
        for order, (block, joining) in enumerate(groupby(cells, lambda cell: self.patch.first_block(cell.layer))):
            new_rows = [streams[self._streams[block]][:, start:]] * len(list(joining))

            def join(
                batch: Tensor, hook: Any, new_rows: list[Tensor] = new_rows, is_first: bool = order == 0
            ) -> Tensor:
                # Before the first join, the batch is only a stand-in that carries the pass through the lower blocks.
                return torch.cat(new_rows if is_first else [batch, *new_rows])

            yield self._streams[block], join

    def _patches(self, cells: list[Cell], start: int, samples: int) -> Iterator[Hook]:
        for layer, name in enumerate(self.patch.hook_names):
            here = [(row, cell) for row, cell in enumerate(cells) if layer in self.patch.patched_layers(cell.layer)]

            def put(batch: Tensor, hook: Any, here: list[tuple[int, Cell]] = here, name: str = name) -> Tensor:
                for row, cell in here:
                    rows, head = (
                        slice(row * samples, (row + 1) * samples),
                        cell.head if self.patch.site == "head" else ...,
                    )
                    batch[rows, cell.position - start, head] = self._source[name][:, cell.position, head]
                return batch

            if here:
                yield name, put


@contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    """Autograd then keeps nothing for the weights' gradients, which are not wanted."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in trainable:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
