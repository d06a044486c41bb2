"""The method's public API. docs/method.md shows the training loop."""

from s3msd.bootstrap import bootstrap
from s3msd.config.settings import Settings
from s3msd.perturb.focusing_set import perturb
from s3msd.predictor import Predictor as load
from s3msd.records import Post
from s3msd.training.loop import save, train
from s3msd.training_sets import training_sets

__all__ = ["Post", "Settings", "bootstrap", "load", "perturb", "save", "train", "training_sets"]
