"""Encoder-decoder models with beams, and prompt lookup."""
