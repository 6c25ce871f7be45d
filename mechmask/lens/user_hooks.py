"""Attaching the user's hooks, so that each acts as it would on one text at a time, or raises."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechmask.errors import InputError, Unsupported, require
from mechmask.lens.window import WINDOW, Rows, shown

Hook = tuple[str, Callable[..., Any]]

LOGITS = "unembed.hook_out"
_ON_LOGITS = (
    f"mechmask computes only the logits that it needs, so a hook on {LOGITS} must treat all positions and prompts "
    "alike: use hooks.edit(name, change) without positions, or hook unembed.hook_in"
)


@dataclass(frozen=True, repr=False)
class WindowAware:
    """A hook function that finds its own rows and positions in `WINDOW`, as those of `mm.hooks` do."""

    function: Callable[..., Tensor | None]
    needs_whole_texts: bool = False
    """Whether caching and padding must be off."""
    is_uniform: bool = False
    """Whether it treats every position of every prompt alike."""

    def __call__(self, activation: Tensor, hook: Any) -> Tensor | None:
        return self.function(activation, hook)


class UserHooks:
    """The hooks passed to a call, and those already on its model. They act only in the passes of `Runner.run`."""

    def __init__(self, points: Mapping[str, Any]) -> None:
        self.rows: Rows | None = None
        """Whose texts the next passes run."""
        self.functions: list[Callable[..., Any]] = []
        self._points = points
        self._uncalled: dict[int, str] = {}

    @contextmanager
    def attached(self, hooks: Iterable[Hook]) -> Iterator[None]:
        hooks = list(hooks)
        are_pairs = all(isinstance(hook, tuple | list) and len(hook) == 2 and callable(hook[1]) for hook in hooks)
        require(are_pairs, "hooks must be a list of (hook name, function) pairs, such as [mm.hooks.block_attention(0)]")
        with ExitStack() as stack:
            for point in named(self._points, lambda name: True):
                if point.fwd_hooks:
                    for function in stack.enter_context(_set_aside(point)):
                        stack.enter_context(added(point, self._guarded(point, function)))
            for number, (name, function) in enumerate(hooks):
                self._uncalled[number] = name if isinstance(name, str) else "any hook that the filter matches"
                for point in named(self._points, name):
                    stack.enter_context(added(point, self._guarded(point, function, number)))
            yield

    def require_all_called(self) -> None:
        """After a whole pass. A model lists points that it never calls, such as `hook_result` by default."""
        for name in self._uncalled.values():
            raise InputError(f"this model's forward pass never calls {name}, so the hook there would do nothing")

    def _guarded(self, point: Any, function: Callable[..., Any], number: int = -1) -> Callable[..., Any]:
        self.functions.append(function)
        if point is self._points.get(LOGITS):
            require(isinstance(function, WindowAware) and function.is_uniform, _ON_LOGITS)
            self._uncalled.pop(number, None)
            return partial(_on_logits, function)

        def guard(activation: Any, hook: Any) -> Any:
            window = WINDOW.get()
            if window is None:  # an analysis is using one module by itself, as when it unembeds
                return None
            self._uncalled.pop(number, None)
            with shown(replace(window, rows=self.rows)):
                if isinstance(function, WindowAware):
                    return function(activation, hook)
                return self._text_by_text(function, activation, hook)

        return guard

    def _text_by_text(self, function: Callable[..., Any], activation: Any, hook: Any) -> Any:
        """Call a plain function on batches of one, so that it cannot mix texts or take one for another."""
        window = WINDOW.get()
        if window is None or not isinstance(activation, Tensor):
            return function(activation, hook=hook)
        # A few models flatten batch and position into one axis inside their MLPs.
        is_flat = activation.ndim == 2 and len(activation) % window.tokens == 0 and activation.is_floating_point()
        results = []
        for row, text in enumerate(activation.split(window.tokens if is_flat else 1)):
            text = text.clone()  # the function may edit it in place
            protected = window.protected[[row % len(window.protected)]]
            rows = self.rows and replace(self.rows, indices=[self.rows.indices[row % len(self.rows.indices)]])
            with shown(replace(window, protected=protected, rows=rows)):  # it may call a hook of ours
                result = function(text, hook=hook)
            require(
                result is None or (isinstance(result, Tensor) and result.shape == text.shape),
                f"the hook on {hook.name} must return None or a tensor of the shape it was given, {list(text.shape)}",
            )
            results.append(text if result is None else result)
        return torch.cat(results)


def _on_logits(function: Callable[..., Any], logits: Tensor, hook: Any) -> Any:
    try:
        return function(logits, hook)
    except InputError as error:  # its own message may speak of rows that are no prompts
        raise InputError(f"{_ON_LOGITS}. The hook raised: {error}") from error


def named(points: Mapping[str, Any], name: str | Callable[[str], bool]) -> list[Any]:
    """The hook point of this name, or those whose names pass this filter."""
    if callable(name):  # a Bridge lists one point under several names
        return list({id(point): point for key, point in points.items() if name(key)}.values())
    require(name in points, f"this model has no hook named {name!r}; model.hook_dict lists them", Unsupported)
    return [points[name]]


@contextmanager
def added(point: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Add a hook after those already there, and remove exactly this one afterwards, whatever happens."""
    point.add_hook(function)
    handle = point.fwd_hooks[-1]
    try:
        yield
    finally:
        handle.hook.remove()
        point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]


@contextmanager
def _set_aside(point: Any) -> Iterator[list[Callable[..., Any]]]:
    """Take a point's hooks off and yield their functions. Afterwards the same handles work again."""
    handles, registered = point.fwd_hooks, point.fwd_hooks[0].hook.hooks_dict_ref()
    before = dict(registered)
    for handle in handles:
        del registered[handle.hook.id]
    point.fwd_hooks = []
    try:
        yield [handle.user_hook for handle in handles]
    finally:
        registered.clear()
        registered.update(before)
        point.fwd_hooks = handles
