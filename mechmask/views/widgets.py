"""circuitsvis views, as the data that `page.js` hands to its components.

circuitsvis' own Python functions load from a CDN or repeat the bundle for each view, so only its bundle is used.
"""

import base64
import html
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from mechmask.analysis import Result
from mechmask.views.text import marked, visible

OPENING_HEADS = 4


@dataclass(frozen=True)
class Widget:
    kind: str
    title: str
    props: dict[str, Any]


def _tokens(result: Result) -> list[str]:
    return [visible(marked(*pair)) for pair in zip(result["token"].values, result["protected"].values, strict=True)]


def attention_widget(title: str, patterns: Result) -> Widget:
    """Every head, opening on those whose later queries give the protected keys the most attention."""
    weights, protected = patterns.values, patterns["protected"].values
    queries = ~protected & (protected.cumsum() > 0)
    shares = weights[:, :, queries if queries.any() else slice(None)][..., protected].sum(-1).mean(-1)
    causal = weights[(..., *np.tril_indices(len(protected)))]
    props = {
        "tokens": _tokens(patterns),
        "layers": patterns["layer"].values.tolist(),
        "heads": weights.shape[1],
        "opening": np.argsort(-abs(shares), axis=None, kind="stable")[:OPENING_HEADS].tolist(),
        "weights": base64.b64encode((causal * 10_000).round().astype("<i2").tobytes()).decode(),
    }
    return Widget("attention", title, props)


def token_widget(title: str, predictions: Result) -> Widget:
    """Tokens coloured by log-probability, or by its difference between two models.

    Both components write their tokens into the page as HTML, so they must arrive unable to form a tag.
    """
    tokens, values = _tokens(predictions), predictions.values[1:].round(3)
    if "difference" in predictions.data.attrs:
        limit = float(abs(values).max(initial=1))
        props = {
            # This one also shows the token as plain text on hover, where an escape would be seen.
            "tokens": [regex.sub(r"(?<=<)(?=[a-zA-Z/!?])|(?<=&)(?=[#\w])", "\u2060", token) for token in tokens[1:]],
            "values": values.tolist(),
            "minValue": -limit,
            "maxValue": limit,
        }
        return Widget("difference", title, {"first": tokens[0], "props": props})
    shown: Any = predictions["alternative"].values[1:] if "alternative" in predictions.data else [[]] * len(values)
    props = {
        "prompt": [html.escape(token) for token in tokens],
        "topKLogProbs": predictions["alternative_log_prob"].values[1:].round(3).tolist(),
        "topKTokens": [[html.escape(visible(token)) for token in row] for row in shown],
        "correctTokenRank": (predictions["rank"].values[1:] - 1).astype(int).tolist(),
        "correctTokenLogProb": values.tolist(),
    }
    return Widget("tokens", title, {"first": tokens[0], "props": props})
