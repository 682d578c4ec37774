"""Text generation from a Hugging Face checkpoint: the generator, and the types of its arguments and results."""

from plait.generate._generator import Generator
from plait.generate._options import Options
from plait.generate._prompts import Prompt
from plait.generate._request import Request
from plait.generate._results import Chunk, Completion, Result

__all__ = ["Chunk", "Completion", "Generator", "Options", "Prompt", "Request", "Result"]
