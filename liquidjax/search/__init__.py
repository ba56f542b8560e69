"""Search spaces, and ask/tell optimizers over them."""

from liquidjax.search.pso import PSO, RandomSearch
from liquidjax.search.space import Choice, Dimension

__all__ = ["PSO", "Choice", "Dimension", "RandomSearch"]
