"""Drives report.html in headless Chromium."""

import json
import shutil
from pathlib import Path

import freebench
import pytest
import torch
from freebench._cli import main
from helpers import overflowing, read_report
from torch import nn

sync_api = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
ODD = "<script>alert(1)<script>"


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    page, troubles = browser.new_page(), []
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on("dialog", troubles.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url))
    yield lambda file="freebench-out/report.html": page.goto(Path(file).absolute().as_uri()) and page
    page.close()
    assert troubles == []


class Square(nn.Module):
    def forward(self, x):
        return x * x  # </script><b>not bold</b>


def program(scale=1):
    model = nn.ModuleDict({ODD: Square(), "tanh": nn.Tanh()})
    with freebench.watch(model) as run:
        for _ in range(3):
            x = overflowing() * scale
            _kept = model[ODD](x), model["tanh"](x), (x / 20).exp()
            run.step()
    return run


def column(page, number):
    return page.locator(f"#apis tbody td:nth-child({number})").all_inner_texts()


@pytest.mark.parametrize(
    ("options", "colour", "doubt"), [({}, "good", ""), ({"ops": "tanh"}, "medium", ", but most calls were not checked")]
)
def test_the_page_begins_with_the_error_and_is_green_only_if_that_can_be_believed(visit, options, colour, doubt):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with freebench.watch(model, explain=True, **options) as run:
        for _ in range(3):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
        model[0].weight.detach().tanh()  # after the last step
    page = visit()
    assert page.inner_text("#accuracy").lower().rstrip(".") in run.summary().splitlines()[0].lower()
    questions = ["How wrong is it?", "Is that ordinary?", "Does it matter?", "Which line?", "What to do"]
    assert page.locator("h2").all_inner_texts()[:5] == questions
    assert (page.inner_text("h1"), page.get_attribute("h1", "class")) == (f"No findings{doubt}", colour)
    assert [label for label in page.locator("svg text").all_text_contents() if label == "3"] == []
    assert all(each.get_attribute("title") for each in page.locator("#apis th button").all())


def test_sort_filter_and_open_a_finding(visit):
    program()
    page = visit()
    assert page.inner_text("h1").startswith("2 findings")
    first, second = page.locator("#findings details").all()
    assert ODD in first.inner_text()
    assert "</script><b>not bold</b>" in first.locator(".culprit").inner_text()
    assert not second.locator("pre").is_visible()
    second.locator("summary").click()
    assert "Subtract the maximum" in second.inner_text()

    page.get_by_role("button", name="operator").click()
    assert column(page, 1) == sorted(column(page, 1))
    page.get_by_role("button", name="operator").click()
    assert column(page, 1)[0] == "aten.tanh"
    page.fill("#apis-filter", "TANH forward")
    assert column(page, 1) == ["aten.tanh"]
    assert page.locator("svg").count() == 3


def test_two_ranks_are_merged_and_the_odd_one_is_marked(visit, monkeypatch):
    for rank, scale in enumerate([0.1, 1]):
        monkeypatch.setenv("RANK", str(rank))
        program(scale)
    main(["report", "freebench-out"])
    page = visit()
    assert "on 2 ranks" in page.inner_text("main")
    assert "rank 1" in page.locator("#findings summary").first.inner_text()
    assert page.locator("#ranks td:nth-child(3).high").all_inner_texts().count("∞") == 2
    assert page.locator("#ranks td:nth-child(2).high").all_inner_texts().count("∞") == 0
    assert visit("freebench-out/rank0/report.html").inner_text("h1") == "No findings"


@pytest.mark.release
def test_ten_thousand_sites_are_drawn_a_few_at_a_time(visit):
    program()
    report = read_report()
    for key, field in (("findings", "module"), ("apis", "api"), ("modules", "module")):
        report[key] = [report[key][0] | {field: f"site.{n}"} for n in range(10_000)]
    Path("freebench-out/report.json").write_text(json.dumps(report))
    main(["report", "freebench-out"])
    page = visit()
    assert page.locator("*").count() < 3000
    page.fill("#findings-filter", "site.9999")
    assert page.locator("#findings details").count() == 1


def test_a_notebook_shows_the_page_inline(visit):
    with freebench.watch() as run:
        torch.ones(2).exp()
    Path("cell.html").write_text(f'<link rel="icon" href="data:,">{run._repr_html_()}', "utf-8")
    assert visit("cell.html").frame_locator("iframe").locator("h1").inner_text() == "No findings"


def test_a_comparison_names_the_call_and_draws_the_run(visit):
    for out, scale in (("a", 1), ("b", 2)):
        model = nn.ModuleDict({ODD: nn.Softplus(scale)})
        with freebench.watch(model, handler="record", out=out):
            model[ODD](torch.arange(4.0)).exp()
    assert "A record was made" in visit("a/report.html").inner_text("h1")
    main(["compare", "a", "b"])
    page = visit("freebench-comparison/comparison.html")
    assert page.inner_text("h1") == "The runs part at aten.softplus.0.forward"
    assert f"in {ODD}" in page.inner_text("#events")
    assert page.locator("svg circle > title").count() == 6
