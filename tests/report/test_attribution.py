import numpy as np
import pandas as pd

from liquidjax.report import attribution


def profits(time, position, pnl, **rules):
    table = pd.DataFrame({"time": time, "position": position, "pnl_bps": pnl, "ridge_pnl_bps": 1.0})
    summary = {"target": {"kind": "return"}, "rules": rules}
    return [each.totals["model"] for each in attribution.profits(summary, table)]


def test_profit_falls_in_the_year_and_the_local_hour_in_which_it_was_made():
    time = pd.date_range("2023-10-01", "2024-04-01", freq="h", tz="America/New_York")
    pnl = 3.0 * (time.hour == 9) - 2 * (time.hour == 10)  # The second is the cost of leaving.
    by_year, by_hour = profits(time.tz_convert("UTC"), time.hour == 9, pnl, timezone=str(time.tz))
    assert by_year.to_dict() == {2023: 92, 2024: 91}
    assert by_hour[by_hour != 0].to_dict() == {10: 183}


def test_daily_bars_have_no_hours():
    [by_year] = profits(pd.date_range("2023-12-29", periods=5, tz="UTC"), 1, np.ones(5))
    assert by_year.to_dict() == {2023: 2, 2024: 3}
