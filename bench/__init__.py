"""Benchmarks of Plait beside its peers, one package per strand."""
