"""The "plait" backend of `torch.distributed`. Import this only where PyTorch's autoloading is turned off."""

import plait_autoload

__all__: list[str] = []

plait_autoload.register()
