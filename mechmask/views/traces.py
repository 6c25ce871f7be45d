"""The section that shows causal traces, and patches between two models."""

from mechmask.errors import require
from mechmask.views import trace_figures
from mechmask.views.figures import Named
from mechmask.views.report import Section, Table
from mechmask.views.text import number, visible

_METRICS = {"probability": "probability", "log_probability": "log-probability", "logit_difference": "logit difference"}
_SCORE_LABELS = {"log_probability": "ln P", "logit_difference": "logit difference"}


def tracing(traces: Named) -> Section:
    kinds = {("donor" in trace.data.attrs, trace.metric) for trace in traces.values()}
    require(len(kinds) == 1, "only traces of one metric, and all or none between two models, can stand side by side")
    first = next(iter(traces.values()))
    title = "Patching between models" if "donor" in first.data.attrs else "Causal tracing"
    text = [_procedure(traces), *_notes(traces)]
    return Section(title, " ".join(text), _table(traces), trace_figures.trace_heatmaps(traces))


def tracing_in_nats(traces: Named) -> Section:
    text = (
        "The same cells, as the change in the target's log-probability when that cell is restored. This does not "
        "divide by the gap between the clean and the corrupted run, so models can be compared even where it is small."
    )
    return Section("Causal tracing, in nats", text, figure=trace_figures.trace_heatmaps(traces, all_in_nats=True))


def _procedure(traces: Named) -> str:
    def shared(name: str) -> str | None:
        values = {trace.data.attrs.get(name) for trace in traces.values()}
        return values.pop() if len(values) == 1 else None

    first = next(iter(traces.values()))
    target = f"“{visible(text)}”" if (text := shared("target")) else "each prompt's target"
    measure = f"{_METRICS[first.metric]} of {target}"
    if first.metric == "logit_difference":
        other = f"“{visible(text)}”" if (text := shared("versus")) else "its alternative"
        measure = f"logit difference between {target} and {other}"
    sites = {"residual": "the stream leaving one block", "head": "one head (each layer shows its strongest)"}
    blocks = "one block" if first.window == 1 else f"{first.window} blocks"
    site = sites.get(first.site) or f"the {'MLP' if first.site == 'mlp' else first.site} output of {blocks}"
    if shared("site") is None or shared("window") is None:
        site = "one activation (each panel has its own site)"
    if "donor" in first.data.attrs:
        return (
            f"Both models read the same text, and at one position {site} is replaced with the donor's. An indirect "
            f"effect of 1 takes the {measure} all the way from the model's own to the donor's, and 0 leaves it as it "
            "was. Protected tokens are in ⟦ ⟧. The colours stop at ±1."
        )
    corruption = "swapped for other text" if "swap" in first.data.attrs else "corrupted with noise"
    return (
        f"The protected tokens (in ⟦ ⟧) are {corruption}, then {site} is restored at one position. An indirect effect "
        f"of 1 brings back all of the lost {measure}, and 0 brings back none. Where corruption changed "
        "little, the ratio says little: read it beside the raw probabilities. The colours stop at ±1."
    )


def _notes(traces: Named) -> list[str]:
    notes = []
    if in_nats := [visible(name) for name, trace in traces.items() if trace_figures.is_drawn_in_nats(trace)]:
        notes.append(
            f"For {' and '.join(in_nats)} the gap is so small that the ratio runs far past 1, so the colour is the "
            "change in the target's log-probability, in nats."
        )
    if any(trace_figures.is_clipped(t) and not trace_figures.is_drawn_in_nats(t) for t in traces.values()):
        notes.append("A triangle marks a cell beyond ±1, and its hover gives the value.")
    if screened := [trace for trace in traces.values() if trace.method == "attribution"]:
        notes.append("A cell with a dot is exact; in a panel with dots, the others are estimated from gradients.")
        if unchecked := sum(int(trace.data.attrs.get("unchecked", 0)) for trace in screened):
            notes.append(f"{unchecked} estimated cells may be large; the exact method would settle them.")
    if any(
        "swap" in t.data.attrs and "position" in t.data.dims and t.p_restored.isnull().any() for t in traces.values()
    ):
        notes.append("A blank row has no counterpart in the shorter stand-in.")
    return notes


def _table(traces: Named) -> Table:
    first = next(iter(traces.values()))
    runs = trace_figures.run_names(first)
    kinds = {"p": "P"} | ({"score": _SCORE_LABELS[first.metric]} if first.metric in _SCORE_LABELS else {})
    columns = {
        f"{kind}_{run}": f"{label} {runs[run]}" for kind, label in kinds.items() for run in ("clean", "corrupted")
    }
    rows = [[name, *(number(float(trace[column].mean())) for column in columns)] for name, trace in traces.items()]
    return Table(["", *columns.values()], rows)
