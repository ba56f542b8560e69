"""Says in plain words whether a scorecard's figures show skill and an edge."""

from collections.abc import Mapping
from typing import Any

SIGNIFICANCE = 0.05
FEWEST_TRADES = 30
LEAST_ALPHA_T = 1.96  # Significant at that level on a two-sided test.


def fewest_bars(horizon: int) -> int:
    """Below this, a test's p-value means nothing."""
    return max(30, 4 * horizon)


def times_judged(figures: Mapping[str, Any]) -> int:
    """The bars of one time move together, and so count as one."""
    return figures.get("times", figures["judged_bars"])


def verdict(skill: bool, edge: bool, text: str) -> dict[str, Any]:
    return {"skill": skill, "edge": edge, "text": text}


def withheld(reason: str) -> dict[str, Any]:
    return verdict(False, False, f"No verdict: {reason}.")


def is_significant(p_value: float | None) -> bool:
    return p_value is not None and p_value < SIGNIFICANCE


def judge_returns(
    figures: Mapping[str, Any], horizon: int, may_be_bounce: bool = False
) -> dict[str, Any]:
    if (count := times_judged(figures)) < fewest_bars(horizon):
        return _too_short(count, horizon)
    if (r2 := figures["r2"]) is None or r2 <= 0:
        reason = "the forecasts were no better than always forecasting zero"
        return verdict(False, False, f"No skill and no edge: {reason}.")
    if not (is_significant(figures["p_value"]) and is_significant(figures["hodrick_p_value"])):
        reason = "the forecasts did not follow tradable returns more closely than chance allows"
        return verdict(False, False, f"No skill and no edge: {reason}.")
    if may_be_bounce:
        text = (
            "Skill, but no edge: the forecasts may predict only bid-ask bounce. Each open in these"
            " bars repeats the close before it, returns tend to reverse, and the skill is gone if"
            " orders fill one bar later."
        )
        return verdict(True, False, text)
    skill = "the forecasts predicted tradable returns"
    if why_not := _why_no_edge(figures):
        return verdict(True, False, f"Skill, but no edge: {skill}, but {why_not}.")
    paid = "trading them paid after costs, by more than holding the market explains"
    return verdict(True, True, f"Skill and an edge: {skill}, and {paid}.")


def _why_no_edge(figures: Mapping[str, Any]) -> str | None:
    if (trades := figures["trades"]) < FEWEST_TRADES:
        return f"{trades} trades are too few to judge a profit ({FEWEST_TRADES} are needed)"
    if (psr := figures["psr"]) is None or psr < 1 - SIGNIFICANCE:
        return "trading them showed no reliable profit after costs"
    if figures["total_return"] <= 0:
        return "positions this large lost money once their swings had compounded"
    if (alpha_t := figures["alpha_t"]) is None or alpha_t < LEAST_ALPHA_T:
        return "their profit was not reliably more than holding the market explains"
    return None


def judge_untraded(
    figures: Mapping[str, Any], horizon: int, subject: str, rival: str
) -> dict[str, Any]:
    """The forecasts called `subject` have been tested against those called `rival`."""
    r2, p_value = figures["r2"], figures["p_value"]
    if (count := times_judged(figures)) < fewest_bars(horizon):
        return _too_short(count, horizon)
    if r2 is None or r2 <= 0:
        return verdict(False, False, f"No skill: {subject} were no better than the training mean.")
    if not is_significant(p_value):
        return verdict(False, False, f"No skill: {subject} were not reliably better than {rival}.")
    text = f"Skill: {subject} beat {rival} by more than chance allows; they are not traded."
    return verdict(True, False, text)


def _too_short(bars: int, horizon: int) -> dict[str, Any]:
    return withheld(f"judging takes {fewest_bars(horizon)} bars, and only {bars} could be scored")
