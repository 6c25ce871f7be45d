"""Hugging Face to TransformerLens. This package alone knows whether a model is a HookedTransformer or a Bridge."""

from mechmask.lens.convert import load, to_hooked
from mechmask.lens.forward import Hook, Model, Runner, running
from mechmask.lens.past import Past

__all__ = ["Hook", "Model", "Past", "Runner", "load", "running", "to_hooked"]
