"""The engine: one pure `step`, and the machinery that runs many of them at once."""

from kdjax.training.stage import Problem, Stage, Targets
from kdjax.training.trained import Trained
from kdjax.training.update import Batch, State, init, step

__all__ = ["Batch", "Problem", "Stage", "State", "Targets", "Trained", "init", "step"]
