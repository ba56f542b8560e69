import html
import re
import shlex
import shutil

import pandas as pd
import pytest

import liquidjax
from liquidjax import market
from liquidjax.cli.main import main
from tests.small import SMALL, trials

SYMBOL = "<img src=x onerror=alert(1)>{{7*7}}&$a$"
BRIEF = SMALL | {"search.generations": 1, "target.horizon": 2}


@pytest.fixture(scope="module")
def awkward(bars, tmp_path_factory):
    """A run on a file whose symbol and path look like markup, and which has a row to drop."""
    folder = tmp_path_factory.mktemp("report") / "it's <b>a[1] $(folder)"
    folder.mkdir()
    names = ("time", "open", "high", "low", "close", "volume")
    table = pd.DataFrame({name: getattr(bars, name) for name in names}).assign(symbol=SYMBOL)
    table.loc[5, "close"] = -1
    table.to_csv(folder / "bars.csv", index=False)
    with pytest.warns(liquidjax.LiquidJaxWarning, match="left out"):
        read = market.read_bars(folder / "bars.csv", timezone="Asia/Tokyo", end=bars.time[9000])
    return liquidjax.tune(read, BRIEF, folder / "run", progress=False)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser_it_is_whole_offline_and_fits(awkward, browser, tmp_path, width):
    address = shutil.copy(awkward.path / "report.html", tmp_path / "alone.html").as_uri()
    page = browser.new_context(viewport={"width": width, "height": 800}, offline=True).new_page()
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "dialog", "pageerror"):
        page.on(event, lambda what: complaints.append(what))
    page.goto(address)

    assert ([url for url in requests if not url.startswith("data:")], complaints) == ([address], [])
    text = page.inner_text("body")
    assert text.startswith(awkward.summary["verdict"]["text"])
    assert page.title().startswith(SYMBOL)
    for words in (SYMBOL, "it's <b>a[1] $(folder)/bars.csv", "1 for a price that is not positive"):
        assert words in text
    assert f"{awkward.summary['baselines']['ridge']['sharpe']:.2f}" in text
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    images = page.eval_on_selector_all(
        "img", "all => all.map(i => [i.alt, i.naturalWidth, i.width])"
    )
    assert all(natural > 0 and 220 < shown <= width for _, natural, shown in images)
    titles = " ".join(alt for alt, *_ in images)
    for words in ("Equity", "Drawdown", "against cost", "progress", "dropout", "learning curves"):
        assert words in titles


def test_its_command_reproduces_the_run(awkward, tmp_path):
    command = re.search("<pre>(.*)</pre>", (awkward.path / "report.html").read_text(), re.S)[1]
    program, *arguments = shlex.split(html.unescape(command).replace("\\\n", ""))
    assert program == "liquidjax"
    assert main([*arguments, "--workdir", str(tmp_path)]) == 0
    assert trials(tmp_path) == trials(awkward)
    assert (tmp_path / "holdout.csv").read_text() == (awkward.path / "holdout.csv").read_text()


def test_the_report_command_writes_the_same_page_from_the_folder_alone(awkward, tmp_path, capsys):
    folder = shutil.copytree(awkward.path, tmp_path / "moved")
    (folder / "report.html").unlink()
    assert main(["report", str(folder)]) == 0
    assert (folder / "report.html").read_text() == (awkward.path / "report.html").read_text()
    (folder / "holdout.csv").write_text("nonsense")
    assert main(["report", str(folder)]) == 2
    assert "holdout.csv is damaged" in capsys.readouterr().err


def test_a_notebook_shows_the_summary(run):
    shown = run._repr_html_()
    assert run.summary["verdict"]["text"] in shown
    assert f"<td>{run.summary['holdout']['r2']:.4f}</td>" in shown
    assert "Sharpe &gt; 0" in shown
