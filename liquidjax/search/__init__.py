"""Search spaces, and ask/tell optimizers over them."""

from liquidjax.search.guided import GuidedPSO
from liquidjax.search.methods import Searcher
from liquidjax.search.pso import PSO, RandomSearch
from liquidjax.search.space import Choice, Dimension

__all__ = ["PSO", "Choice", "Dimension", "GuidedPSO", "RandomSearch", "Searcher"]
