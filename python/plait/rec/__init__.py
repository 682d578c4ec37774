"""From files of events to each user's next items, with HSTU."""

from plait.rec._folder import Epoch
from plait.rec._history import History
from plait.rec._recommender import Recommender
from plait.rec._run import Report
from plait.rec._settings import Settings
from plait.rec._suggestion import Suggestion
from plait.rec._training import train

__all__ = ["Epoch", "History", "Recommender", "Report", "Settings", "Suggestion", "train"]
