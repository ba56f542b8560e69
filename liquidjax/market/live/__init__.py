"""Bars as they come, by the rules that read a file of them."""

from liquidjax.market.live.gathering import Gatherer
from liquidjax.market.live.subscription import Subscription

__all__ = ["Gatherer", "Subscription"]
