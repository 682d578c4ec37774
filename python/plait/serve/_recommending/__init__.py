"""The server behind `plait rec serve`."""
