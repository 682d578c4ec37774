"""Loops that leave a table out, and clipping."""

import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from comm.forking import ON_THIS_HOST, forked, forked_or_fresh, torchrun
from comm.ranks import output_of
from plait import nn
from plait.tables import SGD, NonFiniteGradient, Table
from tables.modules import assert_same_rows, with_dense_copy

IDS = torch.tensor([[1, 2, 2], [2, 5, 1]])


def twins():
    """A model with a table, and the same in plain PyTorch."""
    table, weight = with_dense_copy(Table(4, name="items", optimizer=SGD(1)))
    ours = torch.nn.Sequential(nn.EmbeddingBag(table), torch.nn.Linear(4, 1))
    theirs = torch.nn.Sequential(
        torch.nn.EmbeddingBag.from_pretrained(weight.detach(), freeze=False, mode="sum"), torch.nn.Linear(4, 1)
    )
    theirs[1].load_state_dict(ours[1].state_dict())
    return ours, theirs


def assert_same(ours, theirs):
    assert_same_rows(ours[0].table, theirs[0].weight)
    assert_close(ours[1].state_dict(), theirs[1].state_dict())


def warnings_of(model, passes, *schedule):
    """Each of `schedule` is a call, and the number of backward passes between its turns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(1, passes + 1):
            (model(IDS) + model(IDS)).sum().backward()
            for call, every in schedule:
                if count % every == 0:
                    call()
    return [str(each.message) for each in caught]


def test_a_table_that_nothing_steps_is_warned_of_once():
    model, _ = twins()
    [message] = warnings_of(model, 30, (torch.optim.Adam(model.parameters()).step, 1))
    assert "'items' is not being trained" in message and "10 steps" in message and "TableOptimizer" in message
    model, _ = twins()
    _forgotten = nn.TableOptimizer(model)
    [message] = warnings_of(model, 101, (torch.optim.Adam(model.parameters()).step, 1))
    assert "100 steps" in message
    [message] = warnings_of(twins()[0], 1001)
    assert "1000 backward passes" in message


@pytest.mark.parametrize(
    ("call", "every", "dense_every"),
    [("optimizer", 1100, 1100), ("optimizer", 30, 1), ("step", 64, 64), ("step", 8, 1), ("zero_grad", 2, 1)],
)
def test_accumulating_gradients_on_purpose_is_not_warned_of(call, every, dense_every):
    model, _ = twins()
    call = nn.TableOptimizer(model).step if call == "optimizer" else getattr(model[0].table, call)
    dense = torch.optim.SGD(model.parameters(), 1e-6)
    assert warnings_of(model, every + 20, (dense.step, dense_every), (call, every)) == []


def test_a_table_optimizer_takes_no_other_group():
    model, _ = twins()
    optimizer = nn.TableOptimizer(model)
    with pytest.raises(TypeError, match="steps only the tables"):
        optimizer.add_param_group({"params": model.parameters()})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("max_norm", [0, 0.1, 1000])
def test_clipping_equals_pytorchs(max_norm, scales):
    def train(model, optimizers, clip):
        scaler = torch.amp.GradScaler("cpu", enabled=scales)
        for _ in range(2):
            for ids in (IDS, IDS + 1):
                scaler.scale(model(ids).tanh().sum()).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            yield clip()
            if not scales:  # What comes after clipping is added unclipped.
                model(IDS + 2).tanh().sum().backward()
                yield clip()
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()

    ours, theirs = twins()
    own, other = (torch.optim.SGD(model.parameters(), 1) for model in (ours, theirs))
    assert_close(
        list(train(ours, [own, nn.TableOptimizer(ours)], lambda: nn.clip_grad_norm_(ours, max_norm))),
        list(train(theirs, [other], lambda: torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm))),
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize("overflows", ["table", "dense"])
def test_an_overflow_on_one_side_of_a_clipped_step_skips_both(overflows):
    ours, untouched = twins()
    optimizers, scaler = [torch.optim.SGD(ours.parameters(), 1), nn.TableOptimizer(ours)], torch.amp.GradScaler("cpu")
    part = ours[0](IDS) if overflows == "table" else ours[1].weight
    scaler.scale(ours(IDS).sum() + torch.inf * part.sum()).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="the norm of the gradients is"):
        nn.clip_grad_norm_(ours, 1, error_if_nonfinite=True)
    assert not nn.clip_grad_norm_(ours, 1).isfinite()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    ours[0].table.step()
    assert_same(ours, untouched)
    assert scaler.get_scale() == 2**15


def test_clipping_is_never_lost_silently():
    model, _ = twins()
    model(IDS).sum().backward()
    with pytest.raises(ValueError, match="table 'items' has none"):
        nn.clip_grad_norm_(model, 0.1)
    optimizer = nn.TableOptimizer(model)
    nn.clip_grad_norm_(model, 0.1)
    model[0].table.step()
    with pytest.warns(UserWarning, match="took its last step unclipped"):
        model(IDS).sum().backward()
    model[1].bias.grad.fill_(torch.nan)
    nn.clip_grad_norm_(model, 0.1)
    with pytest.raises(NonFiniteGradient, match="the norm of the gradients is nan"):
        optimizer.step()


@forked_or_fresh
def test_under_ddp_and_fsdp(fresh):
    program = Path(__file__).with_name("data_parallel.py")
    with forked([torchrun([*ON_THIS_HOST, "--nproc-per-node=2"], program, fresh=fresh)]) as (process,):
        assert output_of(process).count("passed\n") == 2
