"""Results as plain text."""

import io
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDTH = 80
_FIGURES = {
    "bars": ("bars", "{:,}"),
    "r2": ("R² against zero", "{:.4f}"),
    "ic": ("IC", "{:.4f}"),
    "p_value": ("p-value of skill", "{:.2g}"),
    "sharpe": ("Sharpe after costs", "{:.2f}"),
    "psr": ("chance Sharpe > 0", "{:.1%}"),
    "trades": ("trades", "{:,}"),
    "max_drawdown": ("max drawdown", "{:.2%}"),
    "total_pnl_bps": ("total P&L, bps", "{:,.1f}"),
    "cost_bps": ("cost a trade, bps", "{:g}"),
    "bars_per_year": ("bars a year", "{:,.0f}"),
}


def summary_text(summary: Mapping[str, Any]) -> str:
    """The closing table: the winner, its holdout figures and the verdict."""
    best = summary["best"]
    winner = {**best["hyperparameters"], "validation loss": best["val_loss"]}
    sides = Table.grid(padding=(0, 6))
    sides.add_row(
        _pairs(
            f"Winner of {summary['trials']}: trial {best['trial']}"
            if summary["trials"] > 1
            else "Model",
            [(name, _shown(value, "{:.4g}")) for name, value in winner.items()],
        ),
        _figures("Holdout", summary["holdout"]),
    )
    lines = [summary["verdict"]["text"]]
    if (times := summary["holdout_scored"]) > 1:
        lines.append(f"This holdout has been scored {times} times; each look makes it less fresh.")
    return _render(sides, "", *lines)


def backtest_text(figures: Mapping[str, Any], verdict: Mapping[str, Any]) -> str:
    return _render(_figures("Backtest", figures), "", verdict["text"])


def bars_text(description: Mapping[str, Any]) -> str:
    rows = {name: value for name, value in description.items() if name != "dropped"}
    dropped = description["dropped"]
    rows["dropped"] = "\n".join(f"{n:,} for {reason}" for reason, n in dropped.items()) or "none"
    return _render(
        _pairs(None, [(name, _shown(value, "{}")) for name, value in rows.items()], "left")
    )


def _figures(title: str, figures: Mapping[str, Any]) -> Table:
    return _pairs(
        title, [(label, _shown(figures[k], form)) for k, (label, form) in _FIGURES.items()]
    )


def _shown(value: Any, form: str) -> str:
    return "n/a" if value is None else form.format(value)


def _pairs(title: str | None, rows: Iterable[tuple[str, str]], justify: Any = "right") -> Table:
    table = Table(box=None, title=title, title_justify="left", show_header=False, pad_edge=False)
    table.add_column()
    table.add_column(justify=justify, overflow="fold")
    for name, value in rows:
        table.add_row(Text(name), Text(value))
    return table


def _render(*parts: Table | str) -> str:
    """Strings are never read as markup."""
    text = io.StringIO()
    console = Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False)
    for part in parts:
        text.write(textwrap.fill(part, _WIDTH) + "\n") if isinstance(part, str) else console.print(
            part
        )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
