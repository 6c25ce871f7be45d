import gc
import json
import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from hypothesis import Phase, settings

import mechmask as mm
from mechmask.commands import main

# Shrinking a failure that runs a model takes minutes.
_PHASES = [Phase.explicit, Phase.generate]
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None, phases=_PHASES)
settings.load_profile("seeded")

HAS_HOOKED = version("transformer-lens").startswith("3.")
KINDS = [(a, "bridge") for a in tiny.ARCHITECTURES] + [(a, "hooked") for a in tiny.ARCHITECTURES[:3] if HAS_HOOKED]


@cache
def _pair(architecture, kind):
    hf = tiny.model(architecture)
    return SimpleNamespace(hf=hf, model=mm.to_hooked(hf, tiny.tokenizer(), kind=kind))


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    """Tests sign their folders with a key of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MECHMASK_KEY_FILE", str(tmp_path_factory.mktemp("key") / "key"))
        yield


@pytest.fixture(autouse=True)
def quick_collections():
    """Each training collects garbage, which takes a second if it must walk everything that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def without_png(monkeypatch):
    monkeypatch.setattr("mechmask.views.report._write_pngs", lambda figures: None)


@pytest.fixture(params=KINDS, ids="-".join)
def pair(request):
    """A Hugging Face model and its conversion, for each architecture and kind."""
    return _pair(*request.param)


@pytest.fixture
def gpt2():
    return _pair("gpt2", "auto")


@pytest.fixture
def model(gpt2):
    return gpt2.model


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def example(tokenizer):
    return mm.encode(tokenizer, "The work of Ann Lee was done", protect=["Ann Lee"])


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a tiny checkpoint."""
    return tiny.save(tmp_path_factory.mktemp("base"))


@pytest.fixture
def data(tmp_path):
    names = ["Zyxwv Qorb", "Ann Lee", "Bo Hart"] * 2
    path = tmp_path / "data.jsonl"
    lines = [
        json.dumps({"text": f"Study {n} was led by {name} in the old laboratory."}) for n, name in enumerate(names)
    ]
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return SimpleNamespace(code=code, out=output.out, err=output.err)

    return run


@pytest.fixture(scope="session")
def chromium():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("no Chromium on PATH")
    return sync_playwright, path


@pytest.fixture
def visit(chromium):
    """Open a file offline. Afterwards, the console must be clean and no request may have left the page."""
    start, path = chromium
    complaints = []
    with start() as playwright:
        browser = playwright.chromium.launch(executable_path=path)

        def open_page(file):
            page = browser.new_context(offline=True, viewport={"width": 1300, "height": 900}).new_page()
            page.on("console", lambda m: m.type in ("error", "warning") and complaints.append(m.text))
            page.on("pageerror", lambda error: complaints.append(str(error)))
            page.on("request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or complaints.append(r.url))
            page.goto(Path(file).as_uri())
            return page

        yield open_page
        browser.close()
    assert complaints == []
