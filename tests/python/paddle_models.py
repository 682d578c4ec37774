"""Random checkpoints under Paddle's tensor names, and their forward passes in plain float64 PyTorch."""

import json
import math

import torch
from safetensors.torch import save_file
from torch.nn import functional

WIDTH, INNER, HEADS, VOCABULARY, POSITIONS = 42, 61, 3, 211, 120


class PaddleModel:
    """Makes each tensor when it is first asked for, so one forward pass defines the checkpoint."""

    def __init__(self, folder, config):
        self.config, self.tensors, self._dice = config, {}, torch.Generator().manual_seed(0)
        self.next_log_probs([5], [])
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))

    def tensor(self, name, *shape, mean=0.0):
        if name not in self.tensors:
            self.tensors[name] = mean + 0.25 * torch.randn(shape, generator=self._dice)
        return self.tensors[name].double()

    def linear(self, name, x, outputs=WIDTH):
        return x @ self.tensor(f"{name}.weight", x.shape[-1], outputs) + self.tensor(f"{name}.bias", outputs)

    def norm(self, name, x):
        gain, bias = self.tensor(f"{name}.weight", WIDTH, mean=1.0), self.tensor(f"{name}.bias", WIDTH)
        return functional.layer_norm(x, [WIDTH], gain, bias)

    def attention(self, name, x, memory, visible):
        inputs = {"q": x, "k": memory, "v": memory}
        q, k, v = (self.linear(f"{name}.{part}_proj", rows).unflatten(1, (HEADS, -1)) for part, rows in inputs.items())
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(WIDTH / HEADS)
        weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
        return self.linear(f"{name}.out_proj", torch.einsum("hqk,khd->qhd", weights, v).flatten(1))

    def layer(self, name, x, visible, *, activation, pre_norm=True, memory=None):
        parts = [lambda x: self.attention(f"{name}.self_attn", x, x, visible)]
        if memory is not None:
            parts.append(lambda x: self.attention(f"{name}.cross_attn", x, memory, torch.tensor(True)))
        parts.append(lambda x: self.linear(f"{name}.linear2", activation(self.linear(f"{name}.linear1", x, INNER))))
        for number, part in enumerate(parts, 1):
            norm = f"{name}.norm{number}"
            x = x + part(self.norm(norm, x)) if pre_norm else self.norm(norm, x + part(x))
        return x


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


class TransformerBase(PaddleModel):
    def __init__(self, folder, *, weight_sharing=True):
        sizes = {"d_model": WIDTH, "d_inner_hid": INNER, "n_head": HEADS, "max_length": POSITIONS}
        layers = {"num_encoder_layers": 2, "num_decoder_layers": 3}
        vocabularies = {"src_vocab_size": VOCABULARY, "trg_vocab_size": VOCABULARY, "weight_sharing": weight_sharing}
        super().__init__(folder, {"model_type": "transformer"} | sizes | layers | vocabularies)

    def next_log_probs(self, source, new_tokens):
        memory = self.stack("encoder", self.embed("src", source), torch.tensor(True))
        x = self.stack("decoder", self.embed("trg", [0, *new_tokens]), causal(1 + len(new_tokens)), memory)
        head = self.words("trg").T if self.config["weight_sharing"] else self.tensor("linear.weight", WIDTH, VOCABULARY)
        return (x @ head).log_softmax(-1)

    def words(self, side):
        side = "src" if self.config["weight_sharing"] else side
        return self.tensor(f"{side}_word_embedding.word_embedding.weight", VOCABULARY, WIDTH)

    def embed(self, side, ids):
        angles = torch.arange(len(ids))[:, None] / 10000 ** (torch.arange(WIDTH // 2).double() / (WIDTH / 2 - 1))
        words = self.words(side)[ids] * (torch.tensor(ids) != 0)[:, None]
        return math.sqrt(WIDTH) * words + torch.cat([angles.sin(), angles.cos()], dim=1)

    def stack(self, side, x, visible, memory=None):
        for index in range(self.config[f"num_{side}_layers"]):
            x = self.layer(f"transformer.{side}.layers.{index}", x, visible, activation=functional.relu, memory=memory)
        return self.norm(f"transformer.{side}.norm", x)


class PrefixModel(PaddleModel):
    def __init__(self, folder, family, **config):
        sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS, "num_hidden_layers": 3}
        tables = {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, "type_vocab_size": 3}
        tokens = {"unk_token_id": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        super().__init__(folder, {"model_type": family} | sizes | tables | tokens | config)

    def next_log_probs(self, prompt, new_tokens, token_type_ids=None, role_ids=None):
        family, ids = self.config["model_type"], prompt + new_tokens
        unimo = family == "unimo"
        activation = functional.relu if unimo else functional.gelu

        def table(name, rows):
            return self.tensor(f"{family}.embeddings.{name}_embeddings.weight", rows, WIDTH)

        def carried(labels):
            return labels + labels[-1:] * len(new_tokens)

        x = table("word", VOCABULARY)[ids] + table("position", POSITIONS)[: len(ids)]
        x = x + table("token_type", 3)[carried(token_type_ids or [0] * len(prompt))]
        if "role_type_size" in self.config:
            roles = table("role", self.config["role_type_size"])
            x = x + roles[carried(role_ids)] if role_ids else x
        x = self.norm("unimo.encoder_norm", x) if unimo else x
        visible = causal(len(ids))
        visible[:, : len(prompt) - 1] = True
        for index in range(3):
            x = self.layer(f"{family}.encoder.layers.{index}", x, visible, activation=activation, pre_norm=not unimo)
        x = x if unimo else self.norm(f"{family}.encoder.norm", x)
        x = self.norm("lm_head.layer_norm", activation(self.linear("lm_head.transform", x[len(prompt) - 1 :])))
        return (x @ table("word", VOCABULARY).T + self.tensor("lm_head.decoder_bias", VOCABULARY)).log_softmax(-1)
