"""Judges forecasts: the backtest, the statistics and the verdict."""
