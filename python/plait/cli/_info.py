"""`plait info`."""

from plait import _native
from plait._sizes import format_size
from plait.cli._escape import json_line
from plait.cli._flags import Json
from plait.cli._terminal import print_table


def info(*, as_json: Json = False) -> None:
    """Show what this build can run, and what it will use on this machine."""
    system = _native.system_info()
    if as_json:
        print(json_line(system), flush=True)
        return
    print_table(
        {
            "version": system["version"],
            "compiler": system["compiler"],
            "instruction set": f"{system['isa']} (this CPU runs {', '.join(system['isas'])})",
            "devices": ", ".join(system["devices"]),
            "threads": system["threads"],
            "available memory": format_size(system["memory"]),
            "model families": ", ".join(system["families"]),
        }
    )
