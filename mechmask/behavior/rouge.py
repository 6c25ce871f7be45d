"""ROUGE, from Google's rouge-score."""

from collections.abc import Sequence

from mechmask.errors import optional
from mechmask.stats import Estimate, bounded_mean

KINDS = ("rouge1", "rouge2", "rougeL")


def rouge(summaries: Sequence[str], references: Sequence[str]) -> dict[str, Estimate]:
    """The mean F-measure of each kind, with stemming."""
    scorer = optional("rouge_score.rouge_scorer", "watermark").RougeScorer(KINDS, use_stemmer=True)
    scores = [scorer.score(reference, summary) for summary, reference in zip(summaries, references, strict=True)]
    return {kind: bounded_mean([score[kind].fmeasure for score in scores], 1) for kind in KINDS}
