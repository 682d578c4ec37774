"""Whether Plait's answer is right, before it is timed."""

import random
from pathlib import Path

import torch

import plait
from bench.gpu.models import PEERS_DEVICE, load_peer
from bench.gpu.race import BATCH_SIZE, NEW_TOKENS, PROMPT_TOKENS


def check(folder: Path, beams: int) -> None:
    """Random weights make near-ties, at which searches part. So this has transformers score Plait's tokens in f32, and
    allows twice the error that transformers itself makes in bf16."""
    generator, dice = plait.Generator(folder, device="cuda", kv_memory="512MiB"), random.Random(1)
    prompts = [dice.choices(range(3, generator.info.vocab_size), k=PROMPT_TOKENS) for _ in range(BATCH_SIZE)]
    results = generator.generate(prompts, max_new_tokens=NEW_TOKENS, num_beams=beams, do_sample=False)
    tokens = torch.tensor([result.tokens for result in results])
    exact = _log_probs(folder, torch.float32, torch.tensor(prompts), tokens)
    rounded = _log_probs(folder, torch.bfloat16, torch.tensor(prompts), tokens)
    torch.cuda.empty_cache()
    allowed = 2 * (rounded - exact).abs().mean()
    chosen = exact.gather(2, tokens[..., None])[..., 0]
    errors = {"log-probabilities": chosen - torch.tensor([result.log_probs for result in results])}
    if beams == 1:
        errors["tokens"] = exact.amax(2) - chosen
    for what, error in errors.items():
        if not (mean := error.abs().mean()) <= allowed:
            raise RuntimeError(f"Plait's {what} are off by {mean:.2g}, where bf16 explains {allowed:.2g}")


@torch.no_grad()
def _log_probs(folder: Path, dtype: torch.dtype, prompts: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Of the whole vocabulary, at each of the tokens' places."""
    model, prompts, tokens = load_peer(folder, dtype), prompts.to(PEERS_DEVICE), tokens.to(PEERS_DEVICE)
    if model.config.is_encoder_decoder:
        logits: torch.Tensor = model(prompts, labels=tokens).logits
    else:
        logits = model(torch.cat([prompts, tokens], 1)).logits[:, PROMPT_TOKENS - 1 : -1]
    return logits.float().log_softmax(-1).cpu()
