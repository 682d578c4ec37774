"""`plait rec`: train a recommender on files of events, ask it, and serve it."""

from plait.cli._rec.serve import serve
from plait.cli._rec.suggest import similar, suggest
from plait.cli._rec.train import train

__all__ = ["serve", "similar", "suggest", "train"]
