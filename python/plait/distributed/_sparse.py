"""The sum of the ranks' sparse tensors. Every rank gathers all entries, and adds them up in the same way."""

import torch
from torch import Tensor

from plait.comm import Communicator
from plait.distributed._work import readable


def _entries_of_each_rank(comm: Communicator, tensor: Tensor) -> list[int]:
    own = torch.tensor([tensor._nnz(), tensor.sparse_dim(), *tensor.shape], device="cpu")
    comm.all_gather(everyones := own.new_empty(comm.size, len(own)), own)
    forms = everyones[:, 1:].tolist()
    for rank, form in enumerate(forms):
        if form != forms[0]:
            raise ValueError(
                f"all_reduce: rank 0's sparse tensor is {forms[0][1:]} with sparse_dim {forms[0][0]}, but rank {rank}'s"
                f" is {form[1:]} with sparse_dim {form[0]}"
            )
    return everyones[:, 0].tolist()


def _concatenated(comm: Communicator, own: Tensor, entries: list[int]) -> Tensor:
    whole, width = own.new_empty(sum(entries), *own.shape[1:]), own.shape[1:].numel() * (1 + own.is_complex())
    comm.all_gather(readable(whole), readable(own), counts=[count * width for count in entries])
    return whole


@torch.no_grad()
def all_reduce_sparse(comm: Communicator, tensor: Tensor, op: str) -> None:
    """In place, and coalesced. It blocks, since the sizes of its later collectives come from its first."""
    if op != "sum":
        raise ValueError(f"all_reduce: sparse tensors take only SUM, got {op.upper()}")
    own = tensor.coalesce()
    entries = _entries_of_each_rank(comm, own)
    indices, values = _concatenated(comm, own.indices().T, entries), _concatenated(comm, own.values(), entries)
    tensor.copy_(torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False).coalesce())
