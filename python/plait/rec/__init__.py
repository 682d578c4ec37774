"""From a file of events to each user's next items, with HSTU."""

from plait.rec._folder import Epoch
from plait.rec._recommender import History, Recommender, Suggestion
from plait.rec._settings import Settings
from plait.rec._training import Report, train

__all__ = ["Epoch", "History", "Recommender", "Report", "Settings", "Suggestion", "train"]
