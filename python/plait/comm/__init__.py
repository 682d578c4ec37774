"""Collectives between processes, on any contiguous array that DLPack can share."""

from plait._native import CommError
from plait.comm._communicator import Communicator
from plait.comm._starting import Resources, bind, from_torch, init, join, resources
from plait.comm._work import Plan, Work

__all__ = ["CommError", "Communicator", "Plan", "Resources", "Work", "bind", "from_torch", "init", "join", "resources"]
