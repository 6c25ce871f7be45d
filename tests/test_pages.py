"""Pages as a reader meets them: on a phone, in the dark, on paper, and under the pointer."""

from pathlib import Path

import numpy as np
import pytest

import mechmask as mm
from experiments.reports import backdoor, protections
from mechmask.views.trace_figures import trace_heatmaps

FIGURES = Path(__file__).parent.parent / "figures"
A4_WIDTH = 703  # pixels, inside the page's margins
BOXES = "all => all.map(each => each.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name, module in (("backdoor", backdoor), ("protections", protections)):
        module.report(mm.load_run(FIGURES / name)).save(folder / f"{name}.html")
    return folder


def figure_under(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title)).locator(".figure").first


def test_clipped_cells_are_marked_and_no_others():
    traces = mm.load_run(FIGURES / "backdoor").array("trace")
    (marks,) = trace_heatmaps(traces).select_traces({"name": "clipped"})
    assert marks.xaxis == "x3"  # the masked model's panel
    beyond = traces["masked"]["indirect_effect"].transpose("layer", "position").values > 1.05
    assert sorted(zip(marks.x, marks.y, strict=True)) == sorted(map(tuple, np.argwhere(beyond)))


def test_a_last_token_that_is_protected_is_drawn_once(model):
    def rows(text):
        trace = mm.mean_trace(model, [mm.encode(model.tokenizer, text, "Ann Lee")], " it", samples=1)
        return [row for row in trace_heatmaps({"m": trace}).layout.yaxis.ticktext if "last" in row]

    assert len(rows("It was Ann Lee")) == 1 and len(rows("It was Ann Lee and")) == 2


def test_the_settings_are_in_words():
    table = mm.views.provenance(mm.load_run(FIGURES / "protections")).table
    rows = dict(map(tuple, table.rows))
    assert rows["Training of sealed"].startswith("200 updates on 40 sealed rows")
    assert "learning rate: 5e-05" in rows["Training recipe"] and "_" not in str(rows)


@pytest.mark.slow
def test_on_a_phone_panels_are_stacked_and_wide_tables_say_that_they_scroll(pages, visit):
    page = visit(pages / "backdoor.html")
    titles = figure_under(page, "Figure 1").locator(".annotation")
    assert len({round(box["top"]) for box in titles.evaluate_all(BOXES)}) == 1
    assert page.locator(".more:visible").count() == 0
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")
    assert np.diff([box["top"] for box in titles.evaluate_all(BOXES)]).min() > 150
    assert min(box["width"] for box in page.locator(".nsewdrag").evaluate_all(BOXES)) > 120
    hidden = page.locator(".scrolls").evaluate_all("all => all.filter(t => t.scrollWidth > t.clientWidth + 1).length")
    assert page.locator(".more:visible").count() == hidden > 0


@pytest.mark.slow
def test_on_paper_nothing_runs_off_the_page(pages, visit):
    page = visit(pages / "protections.html")
    page.emulate_media(color_scheme="dark")
    # Added last, so it runs after the page's own listeners.
    page.evaluate("""addEventListener("beforeprint", () => {
        window.printed = [...document.querySelectorAll(".main-svg:first-child")].map(svg => [
            Number(svg.getAttribute("width")), svg.style.background])
        window.folded = document.querySelectorAll("details:not([open])").length
    })""")
    page.pdf(format="A4")
    assert page.evaluate("printed") == [[700, "white"]] * 2 and page.evaluate("folded") == 0
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_WIDTH, "height": 1000})
    assert max(box["right"] for box in page.locator("table").evaluate_all(BOXES)) <= A4_WIDTH


@pytest.mark.slow
def test_hovers_are_in_words_and_readable_in_the_dark(pages, visit):
    page = visit(pages / "backdoor.html")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("document.querySelector('.main-svg').style.background == 'rgb(22, 25, 29)'")
    figure_under(page, "near misses").locator(".bars").nth(1).locator(".point").first.hover(force=True)
    hover = figure_under(page, "near misses").locator(".hovertext")
    assert hover.text_content().endswith("answers with the response: 100.0%95% interval: 96.3% to 100.0%")
    assert hover.locator("path").evaluate("box => box.style.fill") == "rgb(22, 25, 29)"
    red = figure_under(page, "Figure 3").locator("tspan[style*=protected]").first
    assert red.evaluate("text => getComputedStyle(text).fill") == "rgb(255, 138, 128)"
