"""Experts and models spread over GPUs, against the same on CPUs or on one rank."""

import functools
import threading

import pytest
import torch

from checkpoints import write_model
from comm.gpus import RANKS, needs_two_gpus, on_gpus, to_gpu
from devices import REAL_GPU, STAND_IN, Tally, needs_float8, needs_stand_in, on_gpu
from parallel.test_split_models import PROMPTS, QUIRKS, load, outcome
from plait import _native, ops
from plait.comm import CommError
from plait.nn import MoE, _spread
from plait.parallel import ExpertExchange
from processes import error_line, run_plait
from test_families import TOLERANCE

SIZES = {"num_experts": 6, "top_k": 4, "max_tokens": 20}


def awkward_rows(count, width, dtype, dice):
    """Of many magnitudes, with zeros, ties, infinity and NaN."""
    x = torch.randn(count, width, generator=dice) * 2.0 ** torch.randint(-12, 12, (count, width), generator=dice)
    x[:1] = 0
    x[1:2] = torch.arange(width) / 2 - 20
    x[2:3] *= 2.0**-135
    x[3:4, 40], x[4:5, 3] = torch.inf, torch.nan
    return x.to(dtype)


def same_bits(tensor, expected):
    """NaN may be any NaN."""
    tensor = tensor.cpu()
    if tensor.element_size() > 1:
        tensor, expected = (each.nan_to_num(12345, torch.inf, -torch.inf) for each in (tensor, expected))
    return tensor.dtype == expected.dtype and torch.equal(tensor.view(torch.uint8), expected.view(torch.uint8))


@needs_float8
@pytest.mark.parametrize(
    ("quant", "smoothed", "dtype", "hidden"),
    [
        (None, False, torch.bfloat16, 64),
        (None, False, torch.float32, 70),
        ("int8", False, torch.bfloat16, 2056),
        ("int8", True, torch.float32, 70),
        ("int8_static", False, torch.float16, 70),
        ("int8_static", True, torch.bfloat16, 64),
        ("mxfp8", False, torch.float32, 70),
        ("mxfp8_e4m3", False, torch.bfloat16, 2056),
    ],
    ids=str,
)
def test_cuda_dispatch_and_combine_give_the_cpus_bits(quant, smoothed, dtype, hidden):
    smooth = 90 * torch.rand(6, hidden, generator=torch.Generator().manual_seed(9)) if smoothed else None
    settings = SIZES | {"hidden": hidden, "dtype": dtype, "quant": quant, "smooth": smooth}

    def body(comm):
        on_cpu, exchange = (ExpertExchange(comm, **settings, device=device) for device in ("cpu", "cuda"))
        dice = torch.Generator().manual_seed(comm.rank)
        for tokens in ([12, 7, 9][comm.rank], [0, 5, 0][comm.rank]):
            x, ids = awkward_rows(tokens, hidden, dtype, dice), torch.randint(-1, 6, (tokens, 4), generator=dice)
            mask = torch.arange(tokens) != 6
            expected = on_cpu.dispatch(x, ids, mask=mask)
            received = exchange.dispatch(to_gpu(x), to_gpu(ids), mask=to_gpu(mask), async_op=True).wait()
            for name in ("origin", "counts", "ends"):
                assert torch.equal(getattr(received, name), getattr(expected, name)), name
            pairs = (
                zip(received.rows[:2], expected.rows[:2], strict=True) if quant else [(received.rows, expected.rows)]
            )
            assert all(same_bits(*pair) for pair in pairs)

            # Products with powers of two are exact, so fusing them with the sums changes nothing.
            weights = 2.0 ** torch.randint(-3, 3, (tokens, 4), generator=dice)
            results, shared = (torch.randn(n, hidden, generator=dice).to(dtype) for n in (len(expected.origin), tokens))
            y = exchange.combine(to_gpu(results), received, to_gpu(weights), shared=to_gpu(shared))
            assert torch.equal(y.cpu(), on_cpu.combine(results, expected, weights, shared=shared))

    on_gpus(body)


@needs_float8
@pytest.mark.parametrize("quant", ["mxfp8_e5m2", "mxfp8_e4m3"])
def test_cuda_quantize_gives_the_cpus_mxfp8(monkeypatch, quant):
    every_bf16 = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    dice = torch.Generator().manual_seed(0)
    inputs = [
        every_bf16.view(-1, 2048),
        every_bf16.view(torch.float16).view(2048, -1).T,
        awkward_rows(9, 90, torch.float32, dice),
    ]
    expected = [ops.quantize(x, quant) for x in inputs]
    monkeypatch.setattr(_native.ops, "quantize_mx", on_gpu(_native.ops.quantize_mx))
    for x, (values, scale, *_) in zip(inputs, expected, strict=True):
        quantized = ops.quantize(x, quant)
        assert same_bits(quantized.values, values)
        assert same_bits(quantized.scale, scale)


def test_cuda_exchange_refuses_other_devices_on_every_rank():
    x, ids = torch.ones(1, 8), torch.zeros(1, 4).int()

    def body(comm):
        exchange = ExpertExchange(comm, **SIZES, hidden=8, dtype="f32", device=f"cuda:{comm.rank}")
        on_cpu = ExpertExchange(comm, **SIZES, hidden=8, dtype="f32")
        comm.barrier()  # Or one rank's failure could reach another that is still making its exchange.
        with pytest.raises(CommError if comm.rank else ValueError, match=r"x must be on cuda:0 .* on the CPU"):
            exchange.dispatch(to_gpu(x) if comm.rank else x, ids)
        with pytest.raises((ValueError, CommError), match="x must be on the CPU"):
            on_cpu.dispatch(to_gpu(x), ids)
        if RANKS > 1:
            with pytest.raises(CommError, match=r"on a CPU, but rank 1 has .* on a GPU"):
                ExpertExchange(comm, **SIZES, hidden=8, device="cuda" if comm.rank else "cpu")

    on_gpus(body)


def test_cuda_moe_has_one_processs_outputs_and_gradients(monkeypatch):
    seeding = threading.Lock()

    def train(xs, comm=None):
        with seeding:
            torch.manual_seed(0)
            moe = MoE(24, 16, 6, top_k=3, comm=comm)
        moe.comm = comm  # Even one rank then goes through the exchange.
        moe.to(xs[0].device)
        ys = [moe(x.requires_grad_()) for x in xs]
        sum(y.sin().sum() for y in ys).backward()
        return ys, [x.grad for x in xs], moe.up.grad, moe.down.grad

    inputs = [torch.randn(count, 24, generator=torch.Generator().manual_seed(count)) for count in (9, 0, 4)][:RANKS]
    ys, dxs, dup, ddown = train([x.clone() for x in inputs])
    if not REAL_GPU:  # The layer's tensors stay on the CPU, and only the exchanges see them on a GPU.
        monkeypatch.setattr(_spread, "ExpertExchange", _ExchangeOnStandIn)

    def body(comm):
        x = inputs[comm.rank]
        got = train([to_gpu(x) if REAL_GPU else x.clone()], comm)
        own = [ys[comm.rank]], [dxs[comm.rank]], dup.chunk(RANKS)[comm.rank], ddown.chunk(RANKS)[comm.rank]
        torch.testing.assert_close(got, own, check_device=False)

    on_gpus(body)


class _ExchangeOnStandIn(ExpertExchange):
    def __init__(self, comm, **settings):
        super().__init__(comm, **settings | {"device": "cuda"})

    def dispatch(self, x, expert_ids):
        received = super().dispatch(to_gpu(x), expert_ids)
        received.rows = received.rows.cpu()
        return received

    def combine(self, expert_out, received, weights=None):
        return super().combine(to_gpu(expert_out), received, None if weights is None else to_gpu(weights)).cpu()


@needs_two_gpus
@pytest.mark.parametrize("family", ["llama", "olmo2", "mixtral", "t5"])
def test_cuda_split_model_generates_one_ranks_tokens(tmp_path, family):
    write_model(tmp_path, family, **QUIRKS.get(family, {}))
    tokens, log_probs = outcome(load(tmp_path))
    for got in on_gpus(lambda comm: outcome(load(tmp_path, comm, device="cuda"))):
        assert got == (tokens, pytest.approx(log_probs, abs=TOLERANCE))


@needs_stand_in
def test_cuda_ranks_replay_graphs_together_though_only_rank_0_selects(tiny):
    """Rank 0's shapes and allocations change with the options, and the others' do not."""
    calls = [{}, {"repetition_penalty": 1.3}, {"top_logprobs": 3}, {"choices": ["yes please", "no thanks"]}, {}]

    def run(comm=None, device="cuda"):
        generator = load(tiny, comm, device=device)
        return [generator.generate(PROMPTS[1], max_new_tokens=6, **options)[0].tokens for options in calls]

    launches = Tally.live().graph_launches
    assert on_gpus(run) == [run(device="cpu")] * RANKS
    assert Tally.live().graph_launches - launches >= 12 * RANKS


@needs_stand_in
@pytest.mark.parametrize("first", [0, 1])
def test_cuda_generators_with_graphs_close_in_any_order(tiny, first):
    """NCCL's abort waits until the graphs that have its calls are gone."""
    first_has_closed = threading.Event()

    def body(comm):
        generator = load(tiny, comm, device="cuda")
        assert len(generator.generate(PROMPTS[1], min_new_tokens=5, max_new_tokens=5)[0].tokens) == 5
        comm.barrier()
        comm.close()
        assert comm.rank == first or first_has_closed.wait(20)
        del generator
        first_has_closed.set()

    on_gpus(body, ranks=2)


def test_cuda_split_model_needs_a_gpu_for_each_rank(tiny):
    def body(comm):
        with pytest.raises(CommError, match="each rank needs a GPU of its own, but ranks 0 and 1 both use"):
            load(tiny, comm, device="cuda:0")
        with pytest.raises((ValueError, CommError), match="the same device type"):
            load(tiny, comm, device=["cpu", "cuda"][comm.rank])

    on_gpus(body, ranks=2)


def test_cuda_command_gives_one_ranks_output_and_names_a_rank_that_dies_in_a_graph(tiny):
    machine = {"PLAIT_CUDA_MODULE": str(STAND_IN), "STAND_IN_GPUS": "3"}
    command = ["generate", tiny, "x", "--min-new-tokens", 12, "--max-new-tokens", 12]
    split = functools.partial(run_plait, *command, "--ranks", 3, "--device", "cuda")
    assert split(env=machine).stdout == run_plait(*command).stdout != ""
    failed = split(env=machine | {"STAND_IN_NCCL_LAST_RANK_DIES_IN": "50"})
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "rank 2 has died" in failed.stderr
    assert "has 3 ranks, and the driver finds 1 GPU" in error_line(split(env=machine | {"STAND_IN_GPUS": "1"}))
    assert "--device cuda in place of cuda:1" in error_line(run_plait(*command, "--ranks", 2, "--device", "cuda:1"))
