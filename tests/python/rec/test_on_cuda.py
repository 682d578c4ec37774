"""Training on a GPU."""

from dataclasses import replace

import pytest
import torch

import plait
from cuda_tensors import cuda_tensors
from devices import needs_real_gpu, needs_stand_in
from plait import rec
from plait.tables import Storage
from processes import call_plait, error_line
from rec import shop


@pytest.fixture
def file(tmp_path):
    return shop.write(tmp_path / "events.csv", shop.events())


def test_an_epoch_on_a_gpu_has_the_cpus_losses(tmp_path):
    log = tmp_path / "log.csv"
    events = (f"u{user},i{(user + 3 * time) % 14},{time}\n" for user in range(10) for time in range(7))
    log.write_text("user,item,time\n" + "".join(events))
    settings = replace(shop.SMALL, dropout=0, negatives=4, epochs=2)
    expected = rec.train(log, tmp_path / "cpu", settings=settings)
    with cuda_tensors():
        found = rec.train(log, tmp_path / "cuda", settings=settings, device="cuda")
    assert [epoch.loss for epoch in found.curve] == pytest.approx([epoch.loss for epoch in expected.curve], rel=1e-3)


@needs_real_gpu
def test_a_model_learns_on_a_gpu_and_goes_on_from_either_device(file, tmp_path):
    items = tmp_path / "items.csv"
    items.write_text("item,kind\n" + "".join(f"{shop.name(item)},k{item % 7}\n" for item in range(shop.ITEMS)))
    out, random_state = tmp_path / "model", torch.cuda.get_rng_state()
    storage = Storage(device_memory=shop.ITEMS * 3 * 4 * shop.SMALL.dim)
    for epochs, options in ((1, {}), (6, {"device": "cuda", "storage": storage}), (7, {})):
        report = rec.train(file, out, items=items, settings=replace(shop.SMALL, epochs=epochs), **options)
        assert len(report.curve) == epochs
        if options:
            assert report.hit_rate > 0.7 > 0.35 > report.popular_hit_rate
            assert rec.Recommender(out).suggest(items=["003", "010"], top=1)[0].item == shop.follower("010")
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@needs_stand_in
def test_a_gpu_that_pytorch_cannot_use_is_refused_before_any_work(file, tmp_path):
    with pytest.raises(plait.Error, match="training on cuda:0 needs a PyTorch that can use it"):
        rec.train(file, tmp_path / "model", device="cuda")
    assert not (tmp_path / "model").exists()
    result = call_plait("rec", "train", file, "--out", tmp_path / "model", "--device-memory", "1GiB")
    assert "--device-memory needs --device cuda" in error_line(result)
