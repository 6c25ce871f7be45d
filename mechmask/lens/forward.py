"""Running either kind of model under hooks, on whole texts or on the part after a cached prefix."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformer_lens.model_bridge import TransformerBridge

from mechmask import cpu
from mechmask.data.encoding import Example
from mechmask.errors import InputError, Unsupported, require
from mechmask.lens.past import BridgeCache, HookedCache, Past, prepare_for_cache
from mechmask.lens.user_hooks import Hook, UserHooks, WindowAware, added, named
from mechmask.lens.window import Prompts, Rows, Window, shown
from mechmask.terminal.progress import track

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer

    type Model = HookedTransformer | TransformerBridge
else:
    Model = Any  # TransformerLens 4 has no HookedTransformer to import

FINAL = "unembed.hook_in"
"""What the unembedding reads. A pass stops here, so that only the logits that are needed get computed."""

# Below this many rows, unembedding costs no less: reading the weights takes the time.
_FEWEST_LOGIT_ROWS = 64
# At most this share of a batch's positions is padding.
_MOST_PADDING = 0.25


@dataclass(frozen=True)
class Batch:
    """Examples of similar length, padded on the right, where no real position can see the padding."""

    indices: list[int]
    tokens: Int[Tensor, "batch position"]
    protected: Bool[Tensor, "batch position"]
    real: Bool[Tensor, "batch position"]


@dataclass(frozen=True)
class Abilities:
    """What a model's architecture allows. Conversion finds out."""

    caches: bool = True
    """Keys and values are all that one token hands to the next, so a prefix can be cached."""
    joins: bool = True
    """The stream is all that one block hands to the next, so a hook may add rows. ALiBi's biases are one exception."""
    edits: bool = True
    """A hook's change to the stream is used."""


class _Finished(Exception):  # ends a forward pass early
    pass


class Runner:
    """A model inside `running`."""

    def __init__(self, model: Model, prompts: Prompts | None = None) -> None:
        self.model, self.cfg = model, model.cfg
        self.device = model.W_E.device
        self._points = model.hook_dict
        self._floats = cpu.floats_per_tensor(self.device)
        # A model that TransformerLens itself loaded was never tried.
        self.abilities = getattr(model, "abilities", Abilities(joins=self.cfg.positional_embedding_type != "alibi"))
        self.kernels = cpu.fast_kernels()
        """For the blocks. The unembedding is always exact."""
        self._unembedding_kernels = cpu.fast_kernels()
        self.user_hooks = UserHooks(self._points)
        self.prompts = prompts
        """The prompts of the call. Without them, the examples that `pad` is given count as the prompts."""

    @property
    def shortcuts(self) -> bool:
        """Whether prefixes may be cached and rows padded. Not under a hook that expects to see whole texts."""
        allowed = all(isinstance(f, WindowAware) and not f.needs_whole_texts for f in self.user_hooks.functions)
        return allowed and self.abilities.caches

    @contextmanager
    def attached(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Add an analysis's own hooks, after the user's."""
        with ExitStack() as stack:
            for name, function in hooks:
                for point in named(self._points, name):
                    stack.enter_context(added(point, function))
            yield

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Record gradients at activations, and at no layer's weights."""
        kept = self.kernels, self._unembedding_kernels
        self.kernels = self._unembedding_kernels = cpu.frozen_kernels()
        try:
            with torch.enable_grad():
                yield
        finally:
            self.kernels, self._unembedding_kernels = kept

    def run(
        self,
        tokens: Int[Tensor, "batch position"],
        protected: Bool[Tensor, "#batch all_positions"],
        hooks: Iterable[Hook] = (),
        past: Past | None = None,
        until: str = FINAL,
    ) -> Float[Tensor, "rows position d_model"]:
        """What the unembedding reads. `tokens` follow `past`, which grows by them unless it is frozen.

        The user's hooks take the rows for those of the latest `pad` or `select`.
        """
        past = past or Past(1, 0).prefix(0)
        self.require_fit(past.length + tokens.shape[1])
        final = []

        def finish(activation: Tensor, hook: Any) -> None:
            final.append(activation)
            raise _Finished

        options: dict[str, Any]
        if not self.abilities.caches:
            options = {"use_cache": False} if isinstance(self.model, TransformerBridge) else {}
        elif isinstance(self.model, TransformerBridge):
            options = {prepare_for_cache(self.model): BridgeCache(past), "use_cache": True}
        else:
            cache = HookedCache(past, self.cfg, len(tokens))
            options = {"past_kv_cache": cache, "attention_mask": torch.ones_like(tokens)}
        window = Window(past.length, tokens.shape[1], protected)
        with shown(window), self.attached([*hooks, (until, finish)]), self.kernels, suppress(_Finished):
            self.model(tokens, **options)
        if until == FINAL:
            self.user_hooks.require_all_called()
        if not past.frozen and self.abilities.caches:
            past.length += tokens.shape[1]
        return final.pop()

    def observe(
        self, tokens: Int[Tensor, "batch position"], protected: Bool[Tensor, "batch position"], hooks: Sequence[Hook]
    ) -> None:
        """Run only as far as the last of `hooks`, unless the user has hooks, which may lie further on."""
        self.run(tokens, protected, hooks, until=FINAL if self.user_hooks.functions else hooks[-1][0])

    def select(self, rows: Rows) -> None:
        """Tell the user's hooks whose texts the next passes run."""
        self.user_hooks.rows = rows

    def logits(self, final: Float[Tensor, "rows d_model"]) -> Iterator[tuple[slice, Float[Tensor, "part vocab"]]]:
        """The logits of some rows at a time, each with the slice of rows that they belong to."""
        step = max(_FEWEST_LOGIT_ROWS, self._floats // self.cfg.d_vocab)
        for start in range(0, len(final), step):
            rows = slice(start, start + step)
            with self._unembedding_kernels:
                logits = self._unembed(final[None, rows])[0].float()
            yield rows, logits

    def _unembed(self, final: Float[Tensor, "1 rows d_model"]) -> Float[Tensor, "1 rows vocab"]:
        if not getattr(self.cfg, "adjusts_logits", False):
            return self.model.unembed(final)
        # The model caps or scales its logits after unembedding. One token runs through it, to carry these rows there.
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self.attached([(FINAL, lambda activation, hook: final)]):
            return self.model(token, use_cache=False)

    def log_probs(
        self,
        final: Float[Tensor, "*rows d_model"],
        targets: Int[Tensor, "*#rows"],
    ) -> Float[Tensor, "*rows"]:
        """The log-probability of each row's target."""
        return self.scores(final, targets, [False])[..., 0]

    def scores(
        self, final: Float[Tensor, "*rows d_model"], targets: Int[Tensor, "*#rows"], standardised: Sequence[bool]
    ) -> Float[Tensor, "*rows kind"]:
        """For each of `standardised`: `log_probs`, or their z-scores among the tokens that the row would draw."""
        wanted, shape = targets.expand(final.shape[:-1]).reshape(-1, 1), (*final.shape[:-1], len(standardised))
        parts = []
        for rows, logits in self.logits(final.flatten(0, -2)):
            scores = logits.log_softmax(-1)
            kinds = {False: scores.gather(1, wanted[rows])}
            if any(standardised):
                kinds[True] = _z_scores(scores).gather(1, wanted[rows])
            parts.append(torch.cat([kinds[kind] for kind in standardised], dim=1))
        return torch.cat(parts).view(shape) if parts else final.new_zeros(shape)

    def rows_per_pass(self, positions: int, cached: int = 0) -> int:
        """How many rows of this length to run at once, so that memory stays bounded."""
        keys = positions + cached
        widest = max(positions * 4 * self.cfg.d_model, positions * keys * self.cfg.n_heads, keys * self.cfg.d_model)
        return max(1, self._floats // widest)

    def pad(self, examples: Sequence[Example], indices: Sequence[int] = (0,)) -> Batch:
        """These of the examples as a batch, which is also `select`ed."""

        def padded(rows: Iterable[Sequence[int]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.device)

        chosen = [examples[index] for index in indices]
        tokens, protected = padded(e.ids for e in chosen), padded(e.protected for e in chosen)
        if not 0 <= int(tokens.min()) <= int(tokens.max()) < self.cfg.d_vocab:
            raise InputError(f"a token id is outside this model's {self.cfg.d_vocab} tokens; encode with its tokenizer")
        self.select(Rows(self.prompts or self._as_prompts(examples), list(indices)))
        return Batch(list(indices), tokens, protected.bool(), padded([True] * len(e) for e in chosen))

    def batches(self, examples: Sequence[Example], description: str, cached: int = 0) -> Iterator[Batch]:
        """The examples that the call does not leave out, longest first, in batches that need little padding."""
        indices = [index for index, _ in self.prompts] if self.prompts else range(len(examples))
        self.require_fit(max(len(examples[index]) for index in indices))
        padding = _MOST_PADDING if self.shortcuts else 0
        groups: list[list[int]] = []
        room, shortest = 0, 0.0
        for index in sorted(indices, key=lambda index: -len(examples[index])):
            length = len(examples[index])
            if not room or length < shortest:
                groups.append([])
                room = self.rows_per_pass(length - cached, cached)
                shortest = length - padding * (length - cached)
            groups[-1].append(index)
            room -= 1
        for group in track(groups, description):
            yield self.pad(examples, group)

    def shared_opening(self, examples: Sequence[Example]) -> int:
        """How many positions can be run once for all: each has the same token, mask and next token in every example."""
        # A hook may treat each prompt differently.
        if len(examples) == 1 or self.user_hooks.functions or not self.abilities.caches:
            return 0
        columns = zip(*(zip(example.ids, example.protected, strict=True) for example in examples), strict=False)
        same = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
        return max(0, same - 1)

    def require_edits(self) -> None:
        require(
            self.abilities.edits,
            f"TransformerLens's hooks cannot edit the stream of {architecture_of(self.model)}",
            Unsupported,
        )

    def attention_layers(self) -> list[int]:
        """A hybrid has convolutions or recurrences in its other layers."""
        layers = [layer for layer in range(self.cfg.n_layers) if f"blocks.{layer}.attn.hook_pattern" in self._points]
        require(layers, f"TransformerLens shows no attention patterns for {architecture_of(self.model)}", Unsupported)
        return layers

    def require_fit(self, length: int) -> None:
        require(length <= self.cfg.n_ctx, f"{length} tokens are past the model's context length of {self.cfg.n_ctx}")

    def _as_prompts(self, examples: Sequence[Example]) -> Prompts:
        """The same object for each batch of one list, since `hooks.record` starts afresh on a new one."""
        latest = self.user_hooks.rows
        return latest.prompts if latest and latest.prompts.examples is examples else Prompts(examples)


def _z_scores(log_probs: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
    weights = log_probs.exp()
    centred = log_probs.sub_(torch.linalg.vecdot(weights, log_probs)[:, None])
    return centred.div_(torch.linalg.vecdot(weights.mul_(centred), centred).sqrt().clamp(min=1e-6)[:, None])


@contextmanager
def running(model: Model, hooks: Iterable[Hook] = (), prompts: Prompts | None = None) -> Iterator[Runner]:
    """Run `model` without gradients or dropout, under the user's `hooks` and any that are already attached.

    Give `prompts` where the texts that are run differ from the user's: where they are cut, continued or left out.
    """
    require_hooks(model)
    runner, was_training, hooks = Runner(model, prompts), model.training, list(hooks)
    if hooks:
        runner.require_edits()
    with torch.no_grad(), runner.user_hooks.attached(hooks), ExitStack() as stack:
        if was_training:
            model.eval()
            stack.callback(model.train)
        yield runner


def architecture_of(model: Model) -> str:
    """The name of its class in transformers."""
    origin = getattr(model, "origin", None)  # a model that TransformerLens itself loaded has none
    return origin.model_class.__name__ if origin else str(model.cfg.original_architecture or model.cfg.architecture)


def require_hooks(model: Model) -> None:
    require(
        hasattr(model, "hook_dict"), f"{type(model).__name__} has no hooks; convert it with mm.load or mm.to_hooked"
    )
