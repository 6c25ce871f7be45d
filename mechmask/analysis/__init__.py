"""Analyses of one model, or of two compared, each made of hooks. They return data and never plot."""

# Importing each kind of result registers it, so that any saved one can be loaded.
from mechmask.analysis.attention import Attention, Patterns
from mechmask.analysis.directions import Direction
from mechmask.analysis.grafts import Grafts
from mechmask.analysis.grids import Trace
from mechmask.analysis.logit_parts import Attribution
from mechmask.analysis.probes import Probes
from mechmask.analysis.ranks import Predictions, Ranks
from mechmask.analysis.read_tokens import TokensRead
from mechmask.analysis.result import Result, load_result
from mechmask.analysis.roles import MeanTrace
from mechmask.analysis.weight_change import WeightDiff

__all__ = [
    "Attention",
    "Attribution",
    "Direction",
    "Grafts",
    "MeanTrace",
    "Patterns",
    "Predictions",
    "Probes",
    "Ranks",
    "Result",
    "TokensRead",
    "Trace",
    "WeightDiff",
    "load_result",
]
