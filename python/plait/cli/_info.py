"""`plait info`."""

from plait import _native
from plait._sizes import format_size
from plait.cli._escape import json_line
from plait.cli._flags import Json
from plait.cli._terminal import print_table


def info(*, as_json: Json = False) -> None:
    """Show what this build can run, and what it will use on this machine."""
    system, cuda = _native.system_info(), _native.cuda_info()
    gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(cuda["gpus"])}
    devices = ["cpu", *gpus]
    if as_json:
        print(json_line({**system, "devices": devices, "cuda": cuda}), flush=True)
        return
    print_table(
        {
            "version": system["version"],
            "compiler": system["compiler"],
            "instruction set": f"{system['isa']} (this CPU runs {', '.join(system['isas'])})",
            "devices": ", ".join(devices),
            "CUDA back end": "; ".join(filter(None, [cuda["built"], cuda["problem"]])),
            **gpus,
            "threads": system["threads"],
            "available memory": format_size(system["memory"]),
            "model families": ", ".join(system["families"]),
        }
    )
