"""The reference back end: it runs a program on NumPy, and never calls XLA's compiler."""

from jax_clusterjit._interpreter.evaluator import Evaluator, Function
from jax_clusterjit._interpreter.executable import Executable, run

__all__ = ["Evaluator", "Executable", "Function", "run"]
