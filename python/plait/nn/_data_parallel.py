"""DDP and FSDP2 keep parameters in step over the ranks, and know nothing of tables."""

import warnings
from typing import Any

from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel

from plait.tables import Table


def _spans_ranks(state: Any) -> bool:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return any(group.mesh_info.mesh.size() > 1 for group in groups if group is not None)


def _fsdp_states() -> list[Any]:
    """Of all the modules that `fully_shard` has had, if it spreads any of them over several ranks."""
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState  # It is slow to import.

    states = [state for reference in _module_state_mapping.values() if isinstance(state := reference(), FSDPState)]
    return states if any(map(_spans_ranks, states)) else []


def _drifts(table: Table, where: str) -> str:
    return (
        f"table {table.name!r} has no comm, so {where} each rank would train a copy of its own;"
        " make it with comm=plait.comm.from_torch()"
    )


def require_comm_if_data_parallel(table: Table) -> None:
    """For a lookup that may train the table."""
    if table._comm is not None:
        return
    ddp = DistributedDataParallel._active_ddp_module
    if ddp is not None and ddp.process_group.size() > 1:
        raise ValueError(_drifts(table, "inside DDP"))
    if _module_state_mapping and (states := _fsdp_states()):
        if any(state._training_state.name != "IDLE" for state in states):
            raise ValueError(_drifts(table, "inside FSDP"))
        # The table may belong to another model, or be this rank's alone by design.
        warnings.warn(_drifts(table, "beside FSDP's modules"), stacklevel=1)
