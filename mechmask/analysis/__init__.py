"""Analyses of a model's insides, each made of hooks. They return data and never plot."""

# Importing each kind of result registers it, so that any saved one can be loaded.
from mechmask.analysis.attention import Attention, Patterns
from mechmask.analysis.probes import Probes
from mechmask.analysis.ranks import Predictions, Ranks
from mechmask.analysis.result import Result, load_result
from mechmask.analysis.roles import MeanTrace
from mechmask.analysis.tracing import Trace

__all__ = ["Attention", "MeanTrace", "Patterns", "Predictions", "Probes", "Ranks", "Result", "Trace", "load_result"]
