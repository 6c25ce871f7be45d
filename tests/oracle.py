"""Slow, plain answers from the Hugging Face model alone: no TransformerLens, no cache, no pruning."""

import copy
from contextlib import ExitStack

import numpy as np
import torch


def blocks(hf):
    return next(module for module in hf.modules() if isinstance(module, torch.nn.ModuleList))


def attention_of(block):
    return next(getattr(block, name) for name in ("attn", "attention", "self_attn") if hasattr(block, name))


def projection_of(block):
    names = ("c_proj", "out_proj", "dense", "o_proj")
    return next(module for name, module in attention_of(block).named_modules() if name.split(".")[-1] in names)


def watch(block, site, function):
    """Call `function` on the site's tensor, which it may change in place."""
    if site == "head":
        return projection_of(block).register_forward_pre_hook(lambda _, inputs: function(inputs[0]))
    module = block if site == "residual" else attention_of(block) if site == "attention" else block.mlp
    return module.register_forward_hook(lambda _, __, out: function(out[0] if isinstance(out, tuple) else out))


@torch.no_grad()
def trace(hf, example, target, noise=None, swap=None, site="residual", window=1):
    """P_clean, P_corrupted and P_restored[layer, position, head], with one whole forward pass for each cell."""
    embed, layers = hf.get_input_embeddings(), blocks(hf)
    clean = embed(torch.tensor([example.ids + target]))
    if swap is None:
        corrupted = clean.repeat(len(noise), 1, 1)
        corrupted[:, example.protected_positions] += noise
    else:
        corrupted = embed(torch.tensor([swap + target]))

    def probability(embeddings, watchers):
        with ExitStack() as stack:
            for layer, function in watchers.items():
                stack.enter_context(watch(layers[layer], site, function))
            log_probs = hf(inputs_embeds=embeddings, use_cache=False).logits.double().log_softmax(-1)
        return sum(log_probs[:, len(example) - 1 + i, token] for i, token in enumerate(target)).exp().mean().item()

    saved = {}
    p_clean = probability(clean, {n: lambda x, n=n: saved.update({n: x.clone()}) for n in range(len(layers))})
    heads = hf.config.num_attention_heads if site == "head" else 1
    restored = np.empty((len(layers), len(example), heads))
    for layer, position, head in np.ndindex(restored.shape):

        def put_back(n, position=position, head=head):
            def change(x):
                x[:, position].chunk(heads, -1)[head].copy_(saved[n][:, position].chunk(heads, -1)[head])

            return change

        around = [n for n in range(len(layers)) if -(window // 2) <= n - layer < window - window // 2]
        restored[layer, position, head] = probability(corrupted, {n: put_back(n) for n in around})
    return p_clean, probability(corrupted, {}), restored if site == "head" else restored[..., 0]


@torch.no_grad()
def log_probs(hf, ids):
    """[position, vocabulary]"""
    return hf(torch.tensor([ids])).logits[0].log_softmax(-1)


@torch.no_grad()
def patched_log_probs(hf, ids, donor, donor_ids, target, site="residual", pairs=None):
    """The target's log-probability in the donor, in `hf`, and in `hf` by [layer, position, head] that is patched.

    `pairs` maps a position of the donor's prompt to its place in `ids`. Others are NaN.
    """

    def score(model, prompt):
        scores = log_probs(model, prompt + target).double()
        return sum(scores[len(prompt) - 1 + i, token] for i, token in enumerate(target)).item()

    saved, heads = {}, hf.config.num_attention_heads if site == "head" else 1
    with ExitStack() as stack:
        for n, block in enumerate(blocks(donor)):
            stack.enter_context(watch(block, site, lambda x, n=n: saved.update({n: x.clone()})))
        in_donor = score(donor, donor_ids)
    patched = np.full((len(saved), len(donor_ids), heads), np.nan)
    for layer, position, head in np.ndindex(patched.shape):
        place = position if pairs is None else pairs.get(position)
        if place is not None:
            value = saved[layer][:, position].chunk(heads, -1)[head]

            def put(x, place=place, head=head, value=value):
                x[:, place].chunk(heads, -1)[head].copy_(value)

            with watch(blocks(hf)[layer], site, put):
                patched[layer, position, head] = score(hf, ids)
    return in_donor, score(hf, ids), patched if site == "head" else patched[..., 0]


def part_of(name):
    """By the names that the tiny models' weights have."""
    if "ln_" in name or "norm" in name:
        return "norms"
    return "mlp" if ".mlp." in name else "attention" if "attn" in name or "attention" in name else "embeddings"


def layer_of(name):
    return next((int(word) for word in name.split(".") if word.isdigit()), None)


def grafted(hf, donor, parts, layers=None):
    """A copy of `hf` whose state dict has those of `donor`'s entries."""
    taken = {
        name: weight
        for name, weight in donor.state_dict().items()
        if part_of(name) in parts and (layers is None or layer_of(name) in layers)
    }
    result = copy.deepcopy(hf)
    result.load_state_dict(hf.state_dict() | taken)
    return result


def relative_change(hf, base, part, layer=None):
    old = dict(base.named_parameters())
    names = [name for name in old if part_of(name) == part and layer in (None, layer_of(name))]
    after, before = (torch.cat([dict(m.named_parameters())[name].flatten() for name in names]) for m in (hf, base))
    return ((after - before).norm() / before.norm()).item()


@torch.no_grad()
def logit_parts(hf, ids, target, versus):
    """Each head's and each MLP's output, put through the final norm with its scale held fixed."""
    layers, heads, seen = blocks(hf), hf.config.num_attention_heads, {}
    norm = next(module for name, module in hf.base_model.named_children() if "norm" in name or name == "ln_f")
    with ExitStack() as stack:
        stack.enter_context(norm.register_forward_pre_hook(lambda _, x: seen.update(stream=x[0][0, -1])))
        for n, block in enumerate(layers):
            for site in ("head", "mlp"):
                stack.enter_context(watch(block, site, lambda x, key=(site, n): seen.update({key: x[0, -1]})))
        hf(torch.tensor([ids]))

    def centred(x):
        return x - x.mean() if isinstance(norm, torch.nn.LayerNorm) else x

    unembedding = hf.get_output_embeddings().weight
    direction = (
        norm.weight * (unembedding[target] - unembedding[versus]) / centred(seen["stream"]).square().mean().sqrt()
    )
    by_head = np.empty((len(layers), heads))
    for n, head in np.ndindex(by_head.shape):
        mixed, project = seen["head", n], projection_of(layers[n])
        alone = torch.cat([chunk * (index == head) for index, chunk in enumerate(mixed.chunk(heads))])
        by_head[n, head] = centred(project(alone[None])[0] - project(0 * mixed[None])[0]) @ direction
    return by_head, [float(centred(seen["mlp", n]) @ direction) for n in range(len(layers))]


@torch.no_grad()
def streams(hf, ids):
    """[layer, position, d_model], as each block leaves it."""
    seen = []
    with ExitStack() as stack:
        for block in blocks(hf):
            stack.enter_context(watch(block, "residual", lambda x: seen.append(x[0].clone())))
        hf(torch.tensor([ids]))
    return torch.stack(seen)
