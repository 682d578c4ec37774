"""The servers behind `plait serve` and `plait rec serve`. Their routes are public, and their modules are not."""

__all__: list[str] = []
