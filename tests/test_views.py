import html

import pytest
import tiny
from test_analyses import every_result

import mechmask as mm
from mechmask.views import figures
from mechmask.views.report import Report, Section
from mechmask.views.trace_figures import trace_heatmaps

HOSTILE = ["</script>", "<b>", "<|system|>", "<img src=x onerror=alert(1)>", "&amp;", "<!--"]
PLOTLY, CIRCUITSVIS = "* plotly.js v", "var CircuitsVis="


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Two checkpoints in which each hostile string is one token."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(HOSTILE)
    folders = [tmp_path_factory.mktemp("models") / name for name in ("<b>one", "two")]
    return [
        tiny.save(folder, tiny.model(seed=seed, vocab_size=len(tokenizer)), tokenizer)
        for seed, folder in enumerate(folders)
    ]


def test_a_repeated_token_keeps_its_rows(model):
    example = mm.encode(model.tokenizer, " the was and the was", "and")
    figure = trace_heatmaps({"m": mm.causal_trace(model, example, " it")})
    assert len(figure.data[0].z) == 5 and figure.layout.yaxis.ticktext[0] == figure.layout.yaxis.ticktext[3] == " the"
    assert "⟦ and⟧" in figure.layout.yaxis.ticktext[2] and len(figure.layout.shapes) == 2


def test_a_long_text_is_cut_and_the_page_says_how(model):
    page = mm.inspect(model, "In the " * 60 + "Q was " * 60, "Q", max_tokens=16, samples=1)
    assert "was cut: the model read only tokens" in page.summary and "Q was" in page.summary


def test_the_inspector_opens_with_how_likely_the_protected_tokens_are(model):
    example = mm.encode(model.tokenizer, "It was Ann who", "Ann")
    mean = mm.log_probs(model, example)[0][example.protected_positions].mean()
    page, opening = (mm.inspect({"m": model}, text, "Ann", samples=1) for text in (example.text, "Ann"))
    assert f"Its protected tokens have a mean log-probability of {mean:.3g} in m. Its other" in page.summary
    assert "other tokens" not in opening.summary


def test_inspect_refuses_what_it_cannot_show(cli, base, tmp_path):
    command = ["inspect", base, "--text", "a b", "--protect"]
    assert "no protected term occurs" in cli(*command, "c", "--out", tmp_path / "a.html").err
    assert "must name an .html file" in cli(*command, "a", "--out", tmp_path / "data.csv").err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_inspector_in_a_browser(cli, hostile, tmp_path, visit):
    text = "In Ann " + "".join(HOSTILE) + "\n🙂 it"
    assert cli("inspect", *hostile, "--text", text, "--protect", "Ann", "--out", tmp_path / "page.html").code == 0
    source = (tmp_path / "page.html").read_text()
    assert source.count(PLOTLY) == source.count(CIRCUITSVIS) == 1
    assert "`Query: " in source and "`Src: " not in source
    page = visit(tmp_path / "page.html")
    page.wait_for_selector(".attention canvas")
    assert page.locator(".js-plotly-plot").count() == 2 and page.locator(".attention canvas").count() == 10
    assert page.locator("body img, body b").count() == 0
    for view in (".tokens", ".difference", ".js-plotly-plot"):
        shown = page.locator(view).last.text_content().replace("\u2060", "").replace("\xa0", " ")
        assert all(token in shown for token in [*HOSTILE, "↵", "\ufffd", "⟦"]), shown
    assert "<b>one" in page.locator(".js-plotly-plot").first.text_content()

    attention, model = page.locator(".attention").first, mm.load(hostile[0])
    names = [
        "L{}H{}".format(*head)
        for head in mm.attention_to_protected(model, mm.encode(model.tokenizer, text, "Ann")).top(4)
    ]
    assert attention.locator("h4").all_text_contents() == names and attention.locator("h2").text_content() == names[0]
    attention.locator("h4").nth(2).click()
    page.mouse.move(0, 0)
    attention.locator("h2", has_text=names[2]).wait_for()
    attention.locator("select").select_option(label="Layer 1")
    attention.locator("h2", has_text="L1H0").wait_for()
    page.locator(".tokens span span").nth(3).hover()
    assert "Log Prob" in page.locator("[data-popper-placement]").text_content()


@pytest.mark.slow
def test_every_result_draws_itself_in_a_notebook(model, tmp_path, visit):
    results = every_result(model)
    differences = [result - result for result in results]
    for result in results:
        source = html.unescape(result._repr_html_())
        assert source.count(PLOTLY) + source.count(CIRCUITSVIS) == 1
    (tmp_path / "cell.html").write_text(mm.view(*results, *differences)._repr_html_(), encoding="utf-8")
    page = visit(tmp_path / "cell.html")
    frame = page.frame_locator("iframe")
    frame.locator(".attention canvas").first.wait_for()
    assert frame.locator(".js-plotly-plot").count() == 26
    page.wait_for_function("document.querySelector('iframe').offsetHeight > 5000")


@pytest.mark.slow
def test_a_studys_report_opens_offline(cli, base, data, tmp_path, visit):
    assert (
        cli("study", data, "--protect", "Ann Lee", "--model", base, "--epochs", 1, "--out", tmp_path / "out").code == 0
    )
    page = visit(tmp_path / "out/report.html")
    assert page.locator(".js-plotly-plot").count() == 6
    assert "■" in page.inner_text("body") and "Lee" not in page.inner_text("body")


@pytest.mark.slow
def test_figures_are_written_as_png(model, example, tmp_path, chromium):
    figure = figures.head_heatmaps({"m": mm.attention_to_protected(model, example)})
    Report("t", sections=[Section(figure=figure, file="heads")]).publish(tmp_path, figures=True)
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")
