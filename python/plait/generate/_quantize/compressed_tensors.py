"""The tensors and the settings of a compressed-tensors checkpoint, as transformers opens it."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.generate._quantize.matrices import EXPERT, HEAD
from plait.generate._quantize.rounding import Levels, Scheme
from plait.generate._quantize.tensor_files import Layout


class Storage(NamedTuple):
    scheme: Scheme
    is_packed: bool
    """Otherwise each level is a byte. transformers can open neither a packed embedding nor a packed tied head."""

    @property
    def format(self) -> str:
        return "pack-quantized" if self.is_packed else "int-quantized"

    def layouts(self, weights: Layout) -> dict[str, Layout]:
        """The tensors that stand for one weight, by what follows its name."""
        rows, inputs = weights.shape
        words, scales = -(-inputs * self.scheme.bits // 32), {"_scale": self.scheme.scales_of(weights)}
        if not self.is_packed:
            return {"": Layout("I8", weights.shape, rows * inputs), **scales}
        return {"_packed": Layout("I32", (rows, words), 4 * rows * words), **scales, "_shape": Layout("I64", (2,), 16)}

    def encode(self, levels: Levels) -> bytes:
        return (_pack(levels, self.scheme) if self.is_packed else levels).tobytes()


def _pack(levels: Levels, scheme: Scheme) -> NDArray[np.uint8]:
    """Each row as a stream of unsigned fields, lowest bits first, that ends with a whole word."""
    rows, inputs = levels.shape
    fields = np.pad(levels.view(np.uint8) + np.uint8(-scheme.lowest), ((0, 0), (0, -inputs % 32))).reshape(-1, 8)
    # Eight fields fill whole bytes.
    joined = fields.astype("<u8") @ (np.uint64(1) << np.arange(8, dtype="<u8") * np.uint64(scheme.bits))
    stream: NDArray[np.uint8] = joined.view(np.uint8).reshape(-1, 8)[:, : scheme.bits].reshape(rows, -1)
    return stream[:, : 4 * -(-inputs * scheme.bits // 32)]


def quantization_config(storages: Mapping[str, Storage]) -> dict[str, Any]:
    """For config.json, from each quantised weight's name."""
    targets: dict[tuple[bool, Storage], dict[str, None]] = defaultdict(dict)
    for name, storage in storages.items():
        targets[not EXPERT.search(name), storage][_target(name)] = None
    groups = [
        {
            "targets": list(own),
            "format": storage.format,
            "weights": {
                "type": "int",
                "num_bits": storage.scheme.bits,
                "symmetric": True,
                "strategy": "group" if storage.scheme.group else "channel",
                "group_size": storage.scheme.group,
            },
        }
        # transformers takes the first group that mentions experts for theirs, even if it means shared ones.
        for (_, storage), own in sorted(targets.items(), key=lambda item: item[0][0])
    ]
    formats = {storage.format for storage in storages.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [],
    }


def _target(name: str) -> str:
    """A pattern for a weight's module in memory, where transformers may have added or moved a prefix."""
    if EXPERT.search(name):
        return r"re:.*\.experts\.\d+\.\w+$"
    if HEAD.search(name):
        return r"re:(.*\.)?(lm_head|embed_out)$"
    inner = re.sub(r"^((language_)?model\.)+", "", name.removesuffix(".weight"))
    return rf"re:(\w+\.)?((language_)?model\.)?{re.escape(inner)}$"
