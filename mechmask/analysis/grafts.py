"""The result of `graft_table`."""

from mechmask.analysis.result import Result

NOTHING = "nothing"
EVERYTHING = "everything"


class Grafts(Result):
    """`log_prob[graft, tokens]`: the mean log-probability of a "protected" or an "unprotected" token.

    `low` and `high` hold its 95% interval across texts. The grafts "nothing" and "everything" are the model and the
    donor themselves. `share` is how much of the gap between them a graft closes; NaN where there is no gap.
    """

    main = "log_prob"

    def summary(self) -> str:
        first = self["log_prob"].isel(tokens=0)
        values = ", ".join(f"{graft} {value:.3g}" for graft, value in first.to_series().items())
        return f"ln P of {first['tokens'].item()} tokens, with the donor's {values}"
