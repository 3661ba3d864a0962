"""The page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import gradbridge
from gradbridge.plugin import Location
from tests.core import sketches
from tests.support import ROOT

MARKUP = "</pre></span><img src='https://example.invalid/x'><script>document.title='run'</script>\"'&amp;"


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert found, "These tests need Chromium or Chrome on PATH."
    gradbridge.register(sketches)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)
    gradbridge.unregister(sketches)


@pytest.fixture
def opened(browser):
    def open_page(markup, **options):
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: requests.append(request.url))
        page.set_content(markup)
        return page

    requests = []
    yield open_page
    assert requests == []


@pytest.fixture
def saved():
    return gradbridge.load_reports(ROOT / "tests/core/saved/schema_1.json")[0]


def test_it_shows_the_findings_the_path_the_matrix_and_the_norms(opened, saved):
    page = opened(saved.to_html())
    assert page.locator(".finding").count() == len(saved.findings)
    assert page.locator(".finding pre").first.inner_text() == "scores = model.encoder(x)"
    path = page.locator(".path").first.locator("li").all_inner_texts()
    assert (path[0], path[-1]) == ("encoder.*", "loss") and "(cut)" in path[2]
    assert page.locator(".matrix .head .cell").all_inner_texts() == ["total", "fit", "count"]
    table = page.locator(".matrix .row", has_text="table")
    assert table.locator(".cell").all_inner_texts() == ["✓ ok", "✓ ok", "✕ blocked"]
    assert page.locator(".norms .row", has_text="table").locator(".figure").inner_text() == "3.25e+00"


def test_bars_grow_with_the_logarithm(opened):
    page = opened(sketches.healthy("a", "b", "c").measures(a=1e-6, b=1e-3, c=1.0).report().to_html())
    a, b, c = (bar.bounding_box()["width"] for bar in page.locator(".bar").all())
    assert b - a == pytest.approx(c - b, abs=1) and 0 < a < b


@pytest.mark.parametrize("name", ["blocks.{}.attention.{}", "w{}_{}"])
def test_5000_parameters_fold(opened, name):
    names = [name.format(layer, part) for layer in range(500) for part in range(10)]
    page = opened(sketches.with_cut(names[:25], names[25:]).report().to_html())
    rows = page.locator(".matrix .row:visible")
    before = rows.count()
    assert 2 < before <= 61 and page.locator(".matrix div.row").count() == 5001
    page.locator(".matrix details:not([open]) > summary:visible").first.click()
    assert rows.count() > before


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_is_legible(opened, saved, scheme):
    page = opened(saved.to_html(), color_scheme=scheme)
    luminances = page.evaluate("""() => {
        const linear = c => c <= 10 ? c / 3294 : ((c / 255 + 0.055) / 1.055) ** 2.4;
        const of = colour => colour.match(/\\d+/g).slice(0, 3).map(Number).map(linear)
            .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
        const root = document.querySelector(".gradbridge");
        return [of(getComputedStyle(root).backgroundColor),
                ...[...root.querySelectorAll("article *")].map(e => of(getComputedStyle(e).color))];
    }""")
    paper, inks = luminances[0], luminances[1:]
    assert (paper > 0.5) == (scheme == "light")
    assert min(max(ink, paper) / min(ink, paper) for ink in inks) >= 4.5


@pytest.mark.parametrize("render", ["to_html", "_repr_html_"])
def test_markup_in_a_report_stays_text(opened, render):
    sketch = sketches.with_cut([MARKUP], ["b"], Location(MARKUP, 1, MARKUP, module=MARKUP, source=MARKUP))
    end = sketch.graph.terms["total"]
    sketch.graph.ops[end] = MARKUP
    page = opened(getattr(sketch.ends(**{MARKUP: end}).measures(b=1.0).report(), render)())
    assert page.locator("img, script").count() == 0 and page.title() != "run"
    assert page.locator(".finding pre").inner_text() == MARKUP
    assert page.locator(".matrix .head .cell").last.inner_text() == MARKUP
