"""Lines anyone's table of forecasts up with the bars, and refuses one that is not of them."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import Bars
from liquidjax.market.contracts import instrument_of
from liquidjax.market.features import WARM_UP
from liquidjax.market.forecast_columns import columns_in
from liquidjax.market.returns import Series
from liquidjax.market.scoring.statistics import rank_information_coefficient
from liquidjax.market.times import describe_interval, iso
from liquidjax.market.universe.members import Universe, listing
from liquidjax.market.universe.panel import Panel

TIME = (
    "A time is the start of the bar at whose close the forecast was made, and the order fills at"
    " the next open."
)
_SAME_MARKET = 0.95  # Two vendors' returns of one instrument have a higher rank correlation.
_FEWEST_TO_COMPARE = 10


def of_instrument(forecasts: pd.DataFrame, bars: Bars) -> pd.DataFrame:
    """The rows that a `symbol` column gives to these bars. A future's may name only its product."""
    if "symbol" not in forecasts:
        return forecasts
    symbols = forecasts["symbol"].unique().tolist()
    listed = ", ".join(map(repr, symbols[:5])) + (" and more" if symbols[5:] else "")
    if bars.symbol is None:
        if symbols[1:]:
            raise DataError(
                f"The forecasts are of {listed}. Say whose bars these are with --symbol."
            )
        return forecasts
    for name in (bars.symbol, bars.symbol.partition(".")[0]):
        if (is_ours := forecasts["symbol"].str.casefold() == name.casefold()).any():
            return forecasts[is_ours]
    raise DataError(
        f"The forecasts are of {listed}, and the bars of {bars.symbol!r}. Give their own bars or,"
        " if these are meant, remove the table's column of symbols."
    )


def out_of_sample(forecasts: pd.DataFrame) -> pd.DataFrame:
    """Without the rows that are marked `in_sample`, as `predict` marks them."""
    if "in_sample" not in forecasts or not (is_seen := forecasts["in_sample"] > 0).any():
        return forecasts
    fault = "are marked in_sample, since their bars trained or selected the model"
    if is_seen.all():
        raise DataError(f"All {len(forecasts):,} forecasts {fault}. Forecast later bars.")
    warn(f"{is_seen.sum():,} forecasts {fault}, and are left out.")
    return forecasts[~is_seen]


def align(
    forecasts: pd.DataFrame, data: Universe, horizon: int, actual: Callable[[Bars], Series]
) -> tuple[Panel, pd.DataFrame]:
    """The rows from the first forecast to the last with a known outcome, and the table at each."""
    stop = max(0, len(data.time) - horizon - 1)
    own = _by_member(forecasts, data, stop)
    universe = data.changed(lambda bars: bars if (bars.symbol or "") in own else bars[:0])

    def aligned(bars: Bars) -> pd.DataFrame:
        table, rows = _align_one(own[bars.symbol or ""], bars, data.row_of(bars, stop))
        _check_close(table, bars.close[rows])
        if "actual" in table:
            _check_actual(table["actual"].to_numpy(), actual(bars)[rows], horizon)
        if missing := table[columns_in(table)].isna().any(axis=1).sum():
            warn(f"{missing:,} of the {len(table):,} bars have no forecast.")
        return table

    tables = dict(zip(universe.symbols, universe.each(aligned), strict=True))
    ends = np.concatenate([table.index[[0, -1]] for table in tables.values()])
    first, last = universe.time.searchsorted([ends.min(), ends.max()]).tolist()
    # A model that needs bars to warm up has no share of the equity for an instrument until then.
    unforecast = (b.time.searchsorted(tables[b.symbol or ""].index.to_numpy()[0]) for b in universe)
    panel = Panel.of(universe, slice(first, last + 1), int(min(WARM_UP, *unforecast)))
    return panel, pd.concat(tables[b.symbol or ""].reindex(b.time[rows]) for b, rows in panel)


def _by_member(forecasts: pd.DataFrame, universe: Universe, stop: int) -> dict[str, pd.DataFrame]:
    """The forecasts of each member that has any before the calendar's place `stop`."""
    if universe.is_lone:
        return {universe.symbols[0]: out_of_sample(of_instrument(forecasts, universe.members[0]))}
    if "symbol" not in forecasts:
        raise DataError("The forecasts have no column `symbol`, to say whose each one is.")
    forecasts, spelt = out_of_sample(forecasts), _spellings(universe.symbols)
    symbols = forecasts["symbol"].fillna("")
    owners = symbols.map(
        {name: spelt.get(name) or spelt.get(name.casefold()) for name in {*symbols}}
    )
    if unknown := sorted({*symbols[owners.isna()]}):
        warn(f"There are no bars of {listing(unknown)}, whose forecasts are left out.")
    found = {}
    for symbol, table in forecasts.groupby(owners):
        times = (bars := universe[symbol]).time[: universe.row_of(bars, stop)]
        if len(times) and table["time"].between(times[0], times[-1]).any():
            found[symbol] = table
    if not found:
        raise DataError(f"No forecast has a known outcome. There are {universe}.")
    return found


def _spellings(symbols: Sequence[str]) -> dict[str, str]:
    """Each symbol by the names that a table may give it. The more exact ones prevail."""
    products = {instrument_of(symbol).casefold(): symbol for symbol in symbols if "." in symbol}
    return products | {symbol.casefold(): symbol for symbol in symbols} | {s: s for s in symbols}


def _align_one(forecasts: pd.DataFrame, bars: Bars, stop: int) -> tuple[pd.DataFrame, slice]:
    """By time, from the first forecast to the last before the row `stop`; and those rows."""
    times, decidable = forecasts["time"].to_numpy(), bars.time[:stop]
    within = (
        times[(times >= bars.time[0]) & (times <= decidable[-1])] if len(decidable) else times[:0]
    )
    if not len(within):
        raise DataError(
            f"No forecast has a known outcome. They run from {iso(times[0])} to {iso(times[-1])},"
            f" and there are {bars}."
        )
    places = decidable.searchsorted(within)
    strays = within[decidable[places] != within]
    if len(strays):
        fault = (
            f"{len(strays):,} of {len(within):,} forecasts are at no"
            f" {describe_interval(bars.interval)} bar's start, first {iso(strays[0])}"
        )
        if 2 * len(strays) >= len(within):
            raise DataError(f"{fault}. {TIME} Check --timezone and --interval.")
        warn(f"{fault}, and are left out. {TIME} Check --timezone.")
    if outside := np.count_nonzero((times < bars.time[0]) | (times > bars.time[-1])):
        warn(f"{outside:,} forecasts are before or after the bars, and are left out.")
    rows = slice(int(places[0]), int(places[-1]) + 1)
    return forecasts.set_index("time").reindex(bars.time[rows]), rows


def _check_close(table: pd.DataFrame, close: Series) -> None:
    """`predict` writes each bar's, which shows whose the forecasts are."""
    if "close" not in table:
        return
    is_known = (table["close"] > 0).to_numpy()
    theirs, ours = table["close"].to_numpy()[is_known], close[is_known]
    if _are_unlike(np.diff(np.log(theirs)), np.diff(np.log(ours))):
        raise DataError(
            "The table's `close` does not move as these bars' does, so its forecasts are of other"
            " bars, or at other times. Give their own bars, and check --timezone. If these are"
            " meant, remove that column."
        )


def _check_actual(theirs: Series, ours: Series, horizon: int) -> None:
    is_known = ~np.isnan(theirs + ours)
    if _are_unlike(theirs[is_known], ours[is_known]):
        raise DataError(
            f"The holdout's `actual` is not these bars' outcome at a horizon of {horizon}. Give its"
            " run's own bars, --config.target.horizon and --config.target.kind."
        )


def _are_unlike(theirs: Series, ours: Series) -> bool:
    """By ranks, so that prices may be in other units, or adjusted for other dividends."""
    if len(ours) < _FEWEST_TO_COMPARE or np.allclose(theirs, ours):
        return False
    return (rank_information_coefficient(theirs, ours) or 0) < _SAME_MARKET
