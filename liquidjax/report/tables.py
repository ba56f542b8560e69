"""Results as plain text."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from liquidjax.report import results
from liquidjax.report.results import Row, Summary
from liquidjax.terminal import printable

_WIDTH, _WITH_BASELINES = 88, 104


def summary_text(summary: Summary) -> str:
    """The closing table: the winner, its holdout figures beside the baselines', and the verdict."""
    sides = Table.grid(padding=(0, 6))
    sides.add_row(pairs(None, results.winner(summary)), pairs(None, results.checks(summary)))
    closing = [*results.notes(summary), summary["verdict"]["text"]]
    parts = (results.title(summary), sides, "", *scorecard(summary, "Holdout"), *closing)
    return render(*parts, table_width=_WITH_BASELINES)


def score_text(summary: Summary) -> str:
    """Anyone's forecasts, beside the baselines."""
    closing = [*summary["notes"], "", summary["verdict"]["text"]]
    return render(*scorecard(summary, "Forecasts"), *closing, table_width=_WITH_BASELINES)


def backtest_text(figures: Summary, said: Summary) -> str:
    """`said` has the `verdict`, the `reasons` for missing figures, and the `warnings`."""
    notes = results.reasons(figures, said["reasons"], {}) + results.warnings(said)
    tables = pairs("Backtest", results.figures(figures)), "", *_set_apart(results.coverage(figures))
    return render(*tables, *notes, said["verdict"]["text"])


def scorecard(summary: Summary, heading: str) -> list[Table | str]:
    """The figures beside the baselines', and any quantiles' coverage. A blank line follows."""
    coverage = results.coverage(summary["holdout"], summary["baselines"])
    return [*_set_apart(results.comparison(summary, heading)), *_set_apart(coverage)]


def _set_apart(rows: Sequence[Row]) -> list[Table | str]:
    return [columns(rows), ""] if rows else []


def bars_text(description: Summary) -> str:
    shown = {**description, "volume": f"{description['volume']:,.15g}"}
    return render(pairs(None, results.bars(shown), "left"))


def pairs(title: str | None, rows: Iterable[Row], justify: Any = "right") -> Table:
    table = Table(box=None, title=title, title_justify="left", show_header=False, pad_edge=False)
    table.add_column()
    table.add_column(justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def columns(rows: Sequence[Row], words: Sequence[int] = (0,)) -> Table:
    """The first row is the heading. Columns of `words` are set left, and the others right."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(rows[0]):
        table.add_column(
            _cell(heading), justify="left" if index in words else "right", overflow="fold"
        )
    for row in rows[1:]:
        table.add_row(*map(_cell, row))
    return table


def render(*parts: Table | str, table_width: int = _WIDTH) -> str:
    """Strings are never read as markup."""
    text = io.StringIO()
    console = Console(file=text, width=table_width, color_system=None, force_jupyter=False)
    for part in parts:
        if isinstance(part, str):
            print(textwrap.fill(printable(part), _WIDTH), file=text)
        else:
            console.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _cell(text: str) -> Text:
    return Text(printable(text))
