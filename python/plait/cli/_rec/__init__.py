"""`plait rec`: train a recommender on files of events, ask it, and serve it."""

from plait.cli._rec.serve import serve
from plait.cli._rec.suggest import similar, suggest
from plait.cli._rec.train import TrainCommand, train

__all__ = ["TrainCommand", "serve", "similar", "suggest", "train"]
