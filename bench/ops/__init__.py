"""The fused operators beside PyTorch."""
