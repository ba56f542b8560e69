"""Search spaces, and ask/tell optimizers over them."""

from liquidjax.search.pso import PSO
from liquidjax.search.random_search import RandomSearch
from liquidjax.search.space import Dimension

__all__ = ["PSO", "Dimension", "RandomSearch"]
