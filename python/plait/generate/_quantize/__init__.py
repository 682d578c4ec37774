"""Quantises a checkpoint with calibration. `job.py` has the steps in order."""
