"""Forecasts each period from earlier bars only, and judges the periods as one record."""
