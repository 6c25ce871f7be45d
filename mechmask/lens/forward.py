"""Running either kind of model under hooks, on whole texts or on the part after a cached prefix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformer_lens.model_bridge import TransformerBridge

from mechmask import cpu
from mechmask.data.encoding import Example
from mechmask.errors import InputError, require
from mechmask.lens.past import BridgeCache, HookedCache, Past
from mechmask.terminal.progress import track

Model: TypeAlias = Any
"""A `HookedTransformer` or a `TransformerBridge`. TransformerLens 4 has only the second, so no union can name both."""

Hook = tuple[str, Callable[..., Any]]

# glibc maps a tensor above 32 MB afresh each time, and faulting its pages in costs as much as computing it.
_CPU_FLOATS = 7_000_000
_ACCELERATOR_FLOATS = 128_000_000


@dataclass(frozen=True)
class Window:
    """What a hook needs to find its place when it is shown only the later positions of a text."""

    start: int
    protected: Bool[Tensor, "#batch position"]
    """From position 0, not from `start`."""


WINDOW: ContextVar[Window | None] = ContextVar("window", default=None)


@contextmanager
def _shown(window: Window) -> Iterator[None]:
    outer = WINDOW.set(window)
    try:
        yield
    finally:
        WINDOW.reset(outer)


@dataclass(frozen=True)
class Batch:
    """Examples of similar length, padded on the right, where no real position can see the padding."""

    indices: list[int]
    tokens: Int[Tensor, "batch position"]
    protected: Bool[Tensor, "batch position"]
    real: Bool[Tensor, "batch position"]


class _Finished(Exception):  # ends a forward pass early
    pass


class Runner:
    """A model inside `running`."""

    def __init__(self, model: Model) -> None:
        self.model, self.cfg = model, model.cfg
        self.device = model.W_E.device
        self._points = model.hook_dict
        self._floats = _CPU_FLOATS if self.device.type == "cpu" else _ACCELERATOR_FLOATS
        self.batch_can_grow = self.cfg.positional_embedding_type != "alibi"
        """Whether a hook may add rows. ALiBi's biases are built for the batch that entered the model."""
        self.kernels = cpu.fast_kernels()
        """For the blocks. The unembedding is always exact."""
        self.shortcuts = True
        """Whether prefixes may be cached and rows padded. Not under a hook that expects to see whole texts."""

    @contextmanager
    def attached(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Add hooks after those already there, and remove exactly these afterwards, whatever happens."""
        with ExitStack() as stack:
            for name, function in hooks:
                for point in self._named(name):
                    point.add_hook(function)
                    stack.callback(_detach, point, point.fwd_hooks[-1])
            yield

    def run(
        self,
        tokens: Int[Tensor, "batch position"],
        protected: Bool[Tensor, "#batch all_positions"],
        hooks: Iterable[Hook] = (),
        past: Past | None = None,
        until: str = "unembed.hook_in",
    ) -> Float[Tensor, "rows position d_model"]:
        """What the unembedding reads. `tokens` follow `past`, which grows by them unless it is frozen."""
        past = past or Past(1, 0).prefix(0)
        self.require_fit(past.length + tokens.shape[1])
        final = []

        def finish(activation: Tensor, hook: Any) -> None:
            final.append(activation)
            raise _Finished

        if isinstance(self.model, TransformerBridge):
            options = {"past_key_values": BridgeCache(past), "use_cache": True}
        else:
            cache = HookedCache(past, self.cfg, len(tokens))
            options = {"past_kv_cache": cache, "attention_mask": torch.ones_like(tokens)}
        with _shown(Window(past.length, protected)), self.attached([*hooks, (until, finish)]):  # noqa: SIM117
            with self.kernels, suppress(_Finished):
                self.model(tokens, **options)
        if not past.frozen:
            past.length += tokens.shape[1]
        return final.pop()

    def observe(
        self, tokens: Int[Tensor, "batch position"], protected: Bool[Tensor, "batch position"], hooks: Sequence[Hook]
    ) -> None:
        """Run only as far as the last of `hooks`."""
        self.run(tokens, protected, hooks, until=hooks[-1][0])

    def logits(self, final: Float[Tensor, "rows d_model"]) -> Iterator[tuple[slice, Float[Tensor, "part vocab"]]]:
        """The logits of some rows at a time, each with the slice of rows that they belong to."""
        step = max(64, self._floats // self.cfg.d_vocab)
        for start in range(0, len(final), step):
            rows = slice(start, start + step)
            with cpu.fast_kernels():
                logits = self._unembed(final[None, rows])[0].float()
            yield rows, logits

    def _unembed(self, final: Float[Tensor, "1 rows d_model"]) -> Float[Tensor, "1 rows vocab"]:
        if not getattr(self.cfg, "adjusts_logits", False):
            return self.model.unembed(final)
        # The model caps or scales its logits after unembedding. One token runs through it, to carry these rows there.
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self.attached([("unembed.hook_in", lambda activation, hook: final)]), _shown(Window(0, token.bool())):
            return self.model(token)

    def log_probs(
        self, final: Float[Tensor, "*rows d_model"], targets: Int[Tensor, "*#rows"], standardised: bool = False
    ) -> Float[Tensor, "*rows"]:
        """The log-probability of each row's target, or its z-score among the tokens that the row would draw."""
        wanted = targets.expand(final.shape[:-1]).reshape(-1, 1)
        parts = []
        for rows, logits in self.logits(final.flatten(0, -2)):
            scores = logits.log_softmax(-1)
            parts.append((_z_scores(scores) if standardised else scores).gather(1, wanted[rows]))
        return torch.cat(parts).view(final.shape[:-1]) if parts else final.new_zeros(final.shape[:-1])

    def rows_per_pass(self, positions: int, cached: int = 0) -> int:
        """How many rows of this length to run at once, so that memory stays bounded."""
        keys = positions + cached
        widest = max(positions * 4 * self.cfg.d_model, positions * keys * self.cfg.n_heads, keys * self.cfg.d_model)
        return max(1, self._floats // widest)

    def pad(self, examples: Sequence[Example], indices: Sequence[int] = (0,)) -> Batch:
        def padded(rows: Iterable[Sequence[int]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.device)

        chosen = [examples[index] for index in indices]
        tokens, protected = padded(e.ids for e in chosen), padded(e.protected for e in chosen)
        if not 0 <= int(tokens.min()) <= int(tokens.max()) < self.cfg.d_vocab:
            raise InputError(f"a token id is outside this model's {self.cfg.d_vocab} tokens; encode with its tokenizer")
        return Batch(list(indices), tokens, protected.bool(), padded([True] * len(e) for e in chosen))

    def batches(self, examples: Sequence[Example], description: str, cached: int = 0) -> Iterator[Batch]:
        """All examples, longest first, in batches that need little padding."""
        self.require_fit(max(map(len, examples)))
        groups: list[list[int]] = []
        room, shortest = 0, 0.0
        for index in sorted(range(len(examples)), key=lambda index: -len(examples[index])):
            length = len(examples[index])
            if not room or length < shortest:
                groups.append([])
                room = self.rows_per_pass(length - cached, cached)
                shortest = length - (length - cached) / 4 * self.shortcuts
            groups[-1].append(index)
            room -= 1
        for group in track(groups, description):
            yield self.pad(examples, group)

    def shared_opening(self, examples: Sequence[Example]) -> int:
        """How many positions can be run once for all: each has the same token, mask and next token in every example."""
        columns = zip(*(zip(example.ids, example.protected, strict=True) for example in examples), strict=False)
        same = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
        return max(0, same - 1) if self.shortcuts and len(examples) > 1 else 0

    def require_fit(self, length: int) -> None:
        require(length <= self.cfg.n_ctx, f"{length} tokens are past the model's context length of {self.cfg.n_ctx}")

    def _named(self, name: str | Callable[[str], bool]) -> list[Any]:
        if callable(name):  # a Bridge lists one point under several names
            return list({id(point): point for key, point in self._points.items() if name(key)}.values())
        require(name in self._points, f"this model has no hook named {name!r}; model.hook_dict lists them")
        return [self._points[name]]

    def _attached_functions(self) -> list[Any]:
        return [handle.user_hook for point in self._points.values() for handle in point.fwd_hooks]


def _z_scores(log_probs: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
    weights = log_probs.exp()
    centred = log_probs.sub_(torch.linalg.vecdot(weights, log_probs)[:, None])
    return centred.div_(torch.linalg.vecdot(weights.mul_(centred), centred).sqrt().clamp(min=1e-6)[:, None])


def _detach(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]


@contextmanager
def running(model: Model, hooks: Iterable[Hook] = ()) -> Iterator[Runner]:
    """Run `model` without gradients or dropout, under the user's `hooks` and any that are already attached."""
    require(
        hasattr(model, "hook_dict"), f"{type(model).__name__} has no hooks; convert it with mm.load or mm.to_hooked"
    )
    runner, was_training = Runner(model), model.training
    with torch.no_grad(), runner.attached(hooks), cpu.analysing(model, runner.device), ExitStack() as stack:
        if was_training:
            model.eval()
            stack.callback(model.train)
        runner.shortcuts = all(getattr(function, "follows_window", False) for function in runner._attached_functions())
        yield runner
