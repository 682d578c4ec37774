"""transformers' models on Plait's attention and experts, against their own eager code."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.masking_utils import create_causal_mask

import plait.transformers  # noqa: F401
from checkpoints import random_ids, write_model
from cuda_tensors import cuda_tensors
from devices import REAL_GPU, needs_real_gpu, on_both
from ops import tiny_transformers as tiny
from plait import ops
from plait.transformers._masks import LazyMask
from tiny_configs import ENCODER_DECODERS, MIXTURES

IDS = torch.tensor([random_ids(40), random_ids(40, seed=1)])
PADDED = torch.stack([torch.arange(40) >= 7, torch.arange(40) < 29])
MODELS = [("gpt2", {}), ("llama", {}), ("mistral", {"sliding_window": 9})]


def load(folder, family, **implementations):
    factory = AutoModelForSeq2SeqLM if family in ENCODER_DECODERS else AutoModelForCausalLM
    return factory.from_pretrained(folder, **implementations)


def logits_and_gradients(model, live, **inputs):
    logits = model(IDS, **inputs).logits[live]
    return [
        logits,
        *torch.autograd.grad(
            logits.logsumexp(-1).sum(),
            [each for each in model.parameters() if each.requires_grad],
            materialize_grads=True,
        ),
    ]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-5


@pytest.mark.parametrize(("family", "config"), [*MODELS, ("t5", {}), ("bart", {})])
@pytest.mark.parametrize("padded", [False, True])
def test_training_and_generating(tmp_path, family, config, padded):
    write_model(tmp_path, family, pad_token_id=0, **config)
    ours, theirs = (load(tmp_path, family, attn_implementation=name) for name in ("plait", "eager"))
    live = PADDED | (not padded)
    inputs = {"attention_mask": live.long()} | (
        {"decoder_input_ids": IDS.flip(1)} if family in ENCODER_DECODERS else {}
    )
    assert_close(*(logits_and_gradients(model, live, **inputs) for model in (ours, theirs)))
    for cache, new in (("static", 1), ("static", 5), ("dynamic", 5)):  # The prompt fills the first.
        options = {
            "attention_mask": live[:1].expand(2, -1).long(),
            "max_new_tokens": new,
            "cache_implementation": cache,
        }
        assert torch.equal(ours.generate(IDS, **options), theirs.generate(IDS, **options))


@pytest.mark.parametrize(("family", "config"), MODELS)
@pytest.mark.parametrize("how", ["no cache", "a cache", "a mask of ones", "padding", "offsets"])
def test_packed_documents_never_see_each_other(tmp_path, family, config, how):
    write_model(tmp_path, family, **config)
    ours, theirs = (load(tmp_path, family, attn_implementation=name) for name in ("plait", "eager"))
    lengths = [[12, 1, 27], [25, 15]]
    inputs = {
        "position_ids": torch.stack([torch.cat([*map(torch.arange, row)]) for row in lengths]),
        "use_cache": how != "no cache",
    }
    live = torch.arange(40).expand(2, -1) < (35 if how == "padding" else 40)
    if how in ("a mask of ones", "padding"):
        inputs["attention_mask"] = live.long()
    if how == "offsets":
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor([0, 12, 13, 40, 65, 80])
    alone = [
        theirs(document[None]).logits[0] for ids, row in zip(IDS, lengths, strict=True) for document in ids.split(row)
    ]
    assert_close([ours(IDS, **inputs).logits[live]], [torch.cat(alone)[live.flatten()]])


def tiny_model(family):
    config = AutoConfig.for_model(
        family,
        vocab_size=400,
        hidden_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=30,
        initializer_range=0.3,
    )
    return AutoModel.from_config(config, attn_implementation="plait").eval()


@pytest.mark.parametrize("padding", [None, PADDED])
@pytest.mark.parametrize("skip", [False, True])
def test_a_model_that_computes_with_its_mask_gets_eager_attentions(padding, skip):
    config, masks = tiny_model("llama").config, []
    for config._attn_implementation in ("plait", "eager"):
        mask = create_causal_mask(config, torch.ones(2, 40, 24).half(), padding, None, allow_is_causal_skip=skip)
        masks.append([mask + 0, mask[:, :, -3:], torch.cat([mask, mask]), mask.to(torch.float32)])
    torch.testing.assert_close(*masks, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_changed_in_place_counts_as_changed(mode):
    model, outputs = tiny_model("llama"), []
    for name in ("plait", "eager"):
        model.set_attn_implementation(name)
        with mode():
            mask = create_causal_mask(model.config, torch.ones(2, 40, 24), None, None)
            mask[:, :, :9][..., :9] = 0
            outputs.append([model(IDS, attention_mask=mask).last_hidden_state])
    assert_close(*outputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_never_writes_a_causal_mask_out(monkeypatch, reentrant):
    model, gradients = tiny_model("llama").train(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    monkeypatch.setattr(LazyMask, "write_out", None)
    for name in ("plait", "eager"):
        model.zero_grad()
        model.set_attn_implementation(name)
        model(IDS, attention_mask=PADDED).last_hidden_state[PADDED][:, 0].sum().backward()
        gradients.append([each.grad for each in model.parameters()])
    assert_close(*gradients)


@pytest.mark.parametrize(("family", "made_outside"), [("llama", False), ("llama", True), ("bloom", False)])
@pytest.mark.filterwarnings("ignore:attn_implementation")
@torch.no_grad()
def test_compiled_models(family, made_outside):
    """With a static cache, generation makes masks outside the graph. New ones must not need a new graph."""
    config = tiny.tiny_config(family, num_hidden_layers=1)
    ours, theirs = (tiny.tiny_model(family, config, name) for name in ("plait", "eager"))
    graphs, ids = [], IDS[:, :9] % 100
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for live in (PADDED[:, :9], PADDED[:, 2:11]) if made_outside else [None]:
        mask = create_causal_mask(ours.config, torch.ones(2, 9, 1), live, None) if made_outside else None
        found, expected = compiled(ids, attention_mask=mask, use_cache=False), theirs(ids, attention_mask=live)
        assert_close([found.logits[:, 7:]], [expected.logits[:, 7:]])
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        {"attention_mask": PADDED},
        {"position_ids": torch.arange(40)[None] % 17, "use_cache": False},
        {"position_ids": torch.arange(40)[None] % 17, "attention_mask": PADDED},
        {"cu_seq_lens_q": torch.tensor([0, 12, 40, 80])},
    ],
    ids=lambda inputs: ",".join(inputs),
)
def test_every_tensor_is_made_on_the_models_device(inputs):
    """With another default device, a tensor that is made without naming one cannot meet the model's."""
    model = tiny_model("llama")
    expected = model(IDS, **inputs).last_hidden_state
    with torch.device("meta"):
        assert torch.equal(model(IDS, **inputs).last_hidden_state, expected)


def test_a_model_on_another_device_takes_offsets_from_the_host(monkeypatch):
    def attention(q, k, v, mask, **_):
        assert mask.device == q.device
        return q, q[..., 0].mT

    monkeypatch.setattr(ops, "attention", attention)
    out = tiny_model("llama").to("meta")(IDS.to("meta"), cu_seq_lens_q=torch.tensor([0, 12, 40, 80]))
    assert out.last_hidden_state.is_meta


PACKED_POSITIONS = torch.arange(40)[None] % 17
LAYOUTS = {
    "padded": {"attention_mask": PADDED},
    "packed": {"position_ids": PACKED_POSITIONS, "use_cache": False},
    "plain": {},
}


def fine_tune(implementation, layout, where, dtype):
    """The loss of each step, under autocast if the type is narrow."""
    torch.manual_seed(0)
    config = tiny_model("llama").config
    config.num_key_value_heads, config.head_dim, config.initializer_range = 1, 16, 0.1
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation).to(where).train()
    inputs = {name: x.to(where) if torch.is_tensor(x) else x for name, x in LAYOUTS[layout].items()}
    ids, live = IDS.to(where), inputs.get("attention_mask", torch.ones_like(IDS, device=where).bool())
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(8 if REAL_GPU else 3):
        with torch.autocast(where, dtype, enabled=dtype != torch.float32):
            loss = model(ids, labels=ids.masked_fill(~(live & live.roll(1, 1)), -100), **inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@on_both("layout", LAYOUTS, sample=2)
def test_fine_tuning_has_eager_attentions_losses(layout):
    ours, theirs = (fine_tune(name, layout, "cpu", torch.float32) for name in ("plait", "eager"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours[-1] < ours[0] - 0.2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), pytest.param(torch.bfloat16, 1e-2, marks=needs_real_gpu)]
)
@cuda_tensors()
def test_fine_tuning_a_model_of_cuda_tensors(layout, dtype, tolerance):
    ours, theirs = (fine_tune(name, layout, "cuda", dtype) for name in ("plait", "eager"))
    assert ours == pytest.approx(theirs, rel=tolerance)
    assert ours[-1] < ours[0] - 0.5


@needs_real_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_first_layer_waits_for_a_cuda_stream(layout):
    model = tiny_model("llama").cuda()
    inputs = {name: x.cuda() if torch.is_tensor(x) else x for name, x in LAYOUTS[layout].items()}
    model.layers[0].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    try:
        out = model(IDS.cuda(), **inputs).last_hidden_state
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


def test_positions_that_change_under_one_mask_are_read_again():
    model, positions = tiny_model("llama"), torch.arange(40)[None]
    mask = create_causal_mask(model.config, torch.ones(2, 40, 24), None, None)
    model(IDS, attention_mask=mask, position_ids=positions)
    positions %= 17
    found = model(IDS, attention_mask=mask, position_ids=positions).last_hidden_state
    assert torch.equal(found, model(IDS, position_ids=PACKED_POSITIONS).last_hidden_state)


def test_asking_for_attention_weights_gets_a_warning():
    with pytest.warns(UserWarning, match="returns no attention weights"):
        tiny_model("llama")(IDS, output_attentions=True)


def test_an_encoder_with_padding():
    model, outputs = tiny_model("bert"), []
    for name in ("plait", "eager"):
        model.set_attn_implementation(name)
        outputs.append([model(IDS, attention_mask=PADDED).last_hidden_state[PADDED]])
    assert_close(*outputs)


def test_an_encoder_keeps_to_the_offsets_of_packed_documents():
    model, offsets = tiny_model("bert"), torch.tensor([0, 12, 40])
    positions = torch.cat([torch.arange(12), torch.arange(28)])[None]
    packed = model(IDS[:1], position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).last_hidden_state
    model.set_attn_implementation("eager")
    assert_close([packed], [torch.cat([model(part).last_hidden_state for part in IDS[:1].split([12, 28], 1)], 1)])


@pytest.mark.parametrize("family", [*MIXTURES, "gpt_oss"])
def test_experts_keep_their_parameters(tmp_path, family):
    write_model(tmp_path, family, **({"num_local_experts": 5, "head_dim": 10} if family == "gpt_oss" else {}))
    ours, theirs = (
        load(tmp_path, family, attn_implementation=name, experts_implementation=name) for name in ("plait", "eager")
    )
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert_close(*(logits_and_gradients(model, PADDED, attention_mask=PADDED.long()) for model in (ours, theirs)))


def test_the_fine_tuning_example_has_the_stock_losses(hub_model, monkeypatch, capsys):
    hub_model("distilbert/distilgpt2")
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--steps=3", "--length=48", "--batch=2"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/finetune.py"), run_name="__main__")
    table = capsys.readouterr().out.splitlines()[1:4]
    _, ours, stock = zip(*(map(float, line.split()) for line in table), strict=True)
    assert ours == pytest.approx(stock, abs=2e-3)
