"""The machine's limits, as Plait measures them. A worker of its own runs this, because it takes a gigabyte."""

from plait import _native


class Limits:
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def read_bandwidth(self) -> float:
        return float(_native.measure_read_bandwidth(self._threads))

    def peak_rate(self) -> float:
        return float(_native.measure_peak_rate("bf16", self._threads))
