"""Ways to turn teachers and labels into a student, and the interface for writing another."""

from kdjax.methods.auto import Auto
from kdjax.methods.base import Method
from kdjax.methods.classic import DIST, DecoupledKD, Hinton, StandardisedKD, TopK
from kdjax.methods.dkdhtl import DKDHTL
from kdjax.methods.self_train import SelfTrain
from kdjax.methods.skdhtl import SKDHTL
from kdjax.methods.sup_uhc import SupUHC
from kdjax.methods.supervised import Supervised
from kdjax.methods.tc import TC
from kdjax.methods.uhc import UHC
from kdjax.models.trained import Trained
from kdjax.teachers.answers import Answers
from kdjax.training.stage import Problem, Stage, Targets

__all__ = [
    "DIST",
    "DKDHTL",
    "SKDHTL",
    "TC",
    "UHC",
    "Answers",
    "Auto",
    "DecoupledKD",
    "Hinton",
    "Method",
    "Problem",
    "SelfTrain",
    "Stage",
    "StandardisedKD",
    "SupUHC",
    "Supervised",
    "Targets",
    "TopK",
    "Trained",
]
