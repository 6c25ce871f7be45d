"""The figures of the knock-out stage."""

import mechmask as mm
from mechmask import views


def knockout_sections(run: mm.Run, protected: str, measured: str) -> list[mm.Section]:
    """`protected` says what the protected tokens are, and `measured` what the figures show."""
    if not (counts := next(iter(run.detail("knockout_cases").values()), None)):
        return []
    left_out = f" {counts['too_short']} texts were too short for a control." if counts["too_short"] else ""
    if not counts["used"]:
        return [mm.Section("Beyond the paper: knock-out", f"It was not run.{left_out}")]
    text = (
        f"{measured}, over {counts['used']} texts, when no other position may attend to {protected}. The control "
        f"blocks as many other tokens of each text, drawn at random. Bars are 95% intervals.{left_out}"
    )
    views_of = {"one": ("in one layer", "blocked layer"), "onwards": ("from a layer on", "first blocked layer")}
    sections = []
    for reach, (title, axis) in views_of.items():
        lines = {f"knockout:protected:{reach}": protected, f"knockout:others:{reach}": "other tokens"}
        figure = views.curve_figure(run, lines | {"knockout:nothing": "nothing blocked"}, axis)
        sections.append(
            mm.Section(f"Beyond the paper: knock-out {title}", text, figure=figure, file=f"knockout-{reach}")
        )
    return sections
