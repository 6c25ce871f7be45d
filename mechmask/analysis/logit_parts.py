"""Direct logit attribution: what each head, each MLP and the embedding add to a logit difference.

The final stream is the sum of what every part wrote. With the final norm's scale frozen at its real value, the logit
difference is linear in that stream, so it splits exactly among the parts. The norm's centring, gain and bias are
applied here, since the weights are unprocessed; TransformerLens's `logit_attrs` assumes that they were folded in.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechmask import hooks as hk
from mechmask.analysis.result import Result
from mechmask.analysis.targets import Target, target_ids
from mechmask.data.encoding import Example, as_examples, token_labels
from mechmask.errors import Unsupported, refused_as, require
from mechmask.lens import Hook, Model, running
from mechmask.lens.forward import FINAL, architecture_of
from mechmask.lens.readout import Vector, through_norm

_FIRST_STREAM = "blocks.0.hook_resid_pre"
_NONE = -1  # the layer of a component outside the blocks
_ROUNDING = 0.01  # of the largest part: the parts must add up to within this
_ROUNDING_IN_16_BITS = 0.25


class Attribution(Result):
    """`attribution[component]`, which sums to `logit_difference`. Each has a `part`, and an `in_layer` or -1.

    The parts are "embedding" (with positions), "head", "attention bias", "mlp" and "final bias". Under hooks there is
    also "hooks", for what they wrote into the stream itself. A hybrid's layer without heads has a "mixer".
    `by_head` holds the heads alone, by [layer, head].
    """

    main = "attribution"

    def summary(self) -> str:
        series = self["attribution"].to_series()
        largest = series[series.abs().nlargest(3).index]
        parts = ", ".join(f"{component} {value:+.3g}" for component, value in largest.items())
        return f"logit difference {self.logit_difference:.3g}; its largest parts are {parts}"


class _Component(NamedTuple):
    name: str
    part: str
    value: float
    layer: int = _NONE


@torch.inference_mode(False)  # a norm's linear part is read from its gradient
def logit_attribution(
    model: Model, example: Example | str, target: Target, *, versus: Target | None = None, hooks: Iterable[Hook] = ()
) -> Attribution:
    """Split the logit of `target` less that of `versus`, after `example`. Without `versus`, less the mean logit.

    A logit belongs to one token. Of longer targets, the first token at which the two differ is taken.
    """
    (prompt,) = as_examples(model.tokenizer, [example])
    prompt, tokens = _deciding_tokens(model, prompt, target, versus)
    layers, store = range(model.cfg.n_layers), dict[str, Tensor]()
    sites = (hk.head_outputs, hk.attention_output, hk.mlp_output, hk.residual)
    names = [_FIRST_STREAM, *(site(layer) for layer in layers for site in sites), FINAL]
    with (
        running(model, hooks) as runner,
        refused_as(f"the logits of {architecture_of(model)} cannot be split"),
    ):
        batch = runner.pad([prompt])
        recorders = [hk.record(name, store, _last_position) for name in names if name in model.hook_dict]
        runner.run(batch.tokens, batch.protected, recorders)
        ((_, logits),) = runner.logits(store[FINAL][None].to(model.W_U.dtype))
        contrast = _contrast(logits[0], tokens)
        real = float(contrast @ logits[0])
        unembedding, final_bias = model.W_U.float(), model.b_U.float()
        if getattr(model.cfg, "adjusts_logits", False):  # the factor by which it scales or caps them is frozen too
            contrast *= (logits[0] / (store[FINAL] @ unembedding + final_bias)).nan_to_num(1, 1, 1)
        counted = slice(None) if versus is None else tokens
        along = unembedding[:, counted] @ contrast[counted]
        direction, bias = through_norm(model.ln_final, store[hk.residual(layers[-1])], along)
        components = [_Component("embedding", "embedding", float(store[_FIRST_STREAM] @ direction))]
        components += [part for layer in layers for part in _block(model, layer, store, direction)]
        components.append(_Component("final bias", "final bias", bias + float(final_bias @ contrast)))
        is_hooked = bool(runner.user_hooks.functions)

    rest = real - sum(component.value for component in components)
    if is_hooked:
        components.append(_Component("hooks", "hooks", rest))
    else:
        rounding = _ROUNDING if model.W_E.dtype == torch.float32 else _ROUNDING_IN_16_BITS
        adds_up = abs(rest) <= rounding * max(abs(component.value) for component in components)
        require(adds_up, f"the stream of {architecture_of(model)} is not a sum of its heads and MLPs", Unsupported)
    labels = dict(zip(("target", "versus"), token_labels(model.tokenizer, tokens), strict=False))
    return _labelled(model, components, real, labels)


def _deciding_tokens(model: Model, prompt: Example, target: Target, versus: Target | None) -> tuple[Example, list[int]]:
    """The prompt with the tokens that both targets open with, and each one's next token."""
    targets = [target_ids(model.tokenizer, prompt, each) for each in (target, versus) if each is not None]
    in_vocabulary = all(0 <= token < model.cfg.d_vocab for ids in targets for token in ids)
    require(in_vocabulary, f"a target's token id is outside this model's {model.cfg.d_vocab} tokens")
    differing = [n for n, column in enumerate(zip(*targets, strict=False)) if len(set(column)) == len(targets)]
    require(differing, "the target and versus do not differ in any token, so they have no logit difference")
    shared = differing[0]
    if any(len(ids) > 1 for ids in targets):
        warnings.warn(f"a logit belongs to one token, so token {shared + 1} of the target is attributed", stacklevel=4)
    longer = replace(prompt, ids=prompt.ids + targets[0][:shared], protected=prompt.protected + [False] * shared)
    return longer, [ids[shared] for ids in targets]


def _contrast(logits: Float[Tensor, "vocab"], tokens: list[int]) -> Float[Tensor, "vocab"]:
    """Each logit's weight in the difference."""
    contrast = torch.zeros_like(logits)
    if len(tokens) == 1:
        contrast -= 1 / len(logits)
    else:
        contrast[tokens[1]] = -1
    contrast[tokens[0]] += 1
    return contrast


def _last_position(activation: Tensor) -> Tensor:
    return activation[0, -1].to(torch.float32, copy=True)


def _block(model: Model, layer: int, store: Mapping[str, Tensor], direction: Vector) -> Iterator[_Component]:
    before = store[hk.residual(layer - 1) if layer else _FIRST_STREAM]
    mlp = store.get(hk.mlp_output(layer), torch.zeros_like(before))
    if hk.head_outputs(layer) in store and hk.attention_output(layer) in store:
        yield from _heads(model, layer, store, direction)
    else:
        yield _Component(
            f"L{layer} mixer", "mixer", float((store[hk.residual(layer)] - before - mlp) @ direction), layer
        )
    yield _Component(f"L{layer} MLP", "mlp", float(mlp @ direction), layer)


def _heads(model: Model, layer: int, store: Mapping[str, Tensor], direction: Vector) -> Iterator[_Component]:
    block, mixed = model.blocks[layer], store[hk.head_outputs(layer)]
    by_head = einsum(mixed, block.attn.W_O.float(), "head d_head, head d_head d_model -> head d_model")
    attention, along = store[hk.attention_output(layer)], direction
    if (norm := getattr(block, "ln1_post", None)) is not None:  # Gemma normalises what attention writes
        along, _ = through_norm(norm, by_head.sum(0), direction)
    heads = (by_head @ along).tolist()
    yield from (_Component(f"L{layer}H{head}", "head", value, layer) for head, value in enumerate(heads))
    yield _Component(f"L{layer} attention bias", "attention bias", float(attention @ direction) - sum(heads), layer)


def _labelled(model: Model, components: list[_Component], real: float, labels: dict[str, str]) -> Attribution:
    names, parts, values, layers = (np.array(column) for column in zip(*components, strict=True))
    by_head = np.full((model.cfg.n_layers, model.cfg.n_heads), np.nan)
    for layer in np.unique(layers[parts == "head"]):
        by_head[layer] = values[(parts == "head") & (layers == layer)]
    variables: dict[str, Any] = {
        "attribution": ("component", values),
        "by_head": (("layer", "head"), by_head),
        "logit_difference": real,
    }
    coords = {
        "component": names.astype(object),
        "part": ("component", parts.astype(object)),
        "in_layer": ("component", layers),
        "layer": range(by_head.shape[0]),
        "head": range(by_head.shape[1]),
    }
    return Attribution.of(model, variables, coords, **labels)
