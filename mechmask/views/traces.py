"""The section that shows causal traces."""

from mechmask.views import figures
from mechmask.views.figures import Named
from mechmask.views.report import Section, Table
from mechmask.views.text import number, visible


def tracing(traces: Named) -> Section:
    settings = next(iter(traces.values())).data.attrs
    target = f"“{visible(settings['target'])}”" if "target" in settings else "each prompt's target"
    corruption = "swapped for other text" if "swap" in settings else "drowned in noise"
    restored = {"residual": "the stream leaving one block", "head": "one head (each layer shows its strongest)"}
    site = restored.get(settings["site"]) or f"the {settings['site']} output of {settings['window']} block(s)"
    rows = [[name, *(number(float(t[p].mean())) for p in ("p_clean", "p_corrupted"))] for name, t in traces.items()]
    return Section(
        "Causal tracing",
        f"The protected tokens (in ⟦ ⟧) are {corruption}, then {site} is restored at one position. An indirect effect "
        f"of 1 brings back all of the lost probability of {target}, and 0 brings back none. Where corruption changed "
        "little, the ratio says little: read it beside the raw probabilities. The colours stop at ±1.",
        Table(["", "P clean", "P corrupted"], rows),
        figures.trace_heatmaps(traces),
    )
