"""transformers' answers, in float32, for one unpadded prompt."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

torch.set_num_threads(1)  # a team of threads only slows such small models down


def model_class(config):
    if hasattr(config, "vision_config"):
        return AutoModelForImageTextToText
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


class Reference:
    def __init__(self, model):
        config = AutoConfig.from_pretrained(model)
        self.has_encoder = config.is_encoder_decoder
        self.model = model_class(config).from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )

    def generate(self, prompt, **options):
        return self._run(prompt, **options).sequences[0, self._given(prompt, options) :].tolist()

    def greedy_log_probs(self, prompt, **options):
        """Of the tokens that `generate` chooses, as it computes them: a step at a time."""
        return [row[0].log_softmax(-1).max().item() for row in self._run(prompt, output_logits=True, **options).logits]

    def beams(self, prompt, **options):
        """The tokens and score of each sequence, best first."""
        output = self._run(prompt, output_scores=True, **options)
        first, lengths = self._given(prompt, options), (output.beam_indices >= 0).sum(1).tolist()
        rows = zip(output.sequences.tolist(), lengths, output.sequences_scores.tolist(), strict=True)
        return [(tokens[first : first + length], score) for tokens, length, score in rows]

    @torch.no_grad()
    def next_log_probs(self, prompt, new_tokens):
        """The distribution after each of none, one and so on up to all of `new_tokens`."""
        if not self.has_encoder:
            return self.logits(prompt + new_tokens)[len(prompt) - 1 :].log_softmax(-1)
        inputs = torch.tensor([[self._start(), *new_tokens]])
        return self.model(torch.tensor([prompt]), decoder_input_ids=inputs).logits[0].log_softmax(-1)

    def target_log_probs(self, prompt, target):
        return self.next_log_probs(prompt, target[:-1])[range(len(target)), target].tolist()

    def first_distribution(self, prompt, **options):
        """The probabilities from which the first token is drawn."""
        scores = self._run(prompt, max_new_tokens=1, output_scores=True, **options).scores
        return scores[0][0].double().softmax(-1)

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0]

    def log_probs(self, ids):
        """Of each token but the first."""
        return self.logits(ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()

    def _start(self):
        config = self.model.generation_config
        return config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id

    def _given(self, prompt, options):
        """How many tokens the decoder starts from."""
        forced = options.get("decoder_input_ids", [])
        return len(forced) + (forced[:1] != [self._start()]) if self.has_encoder else len(prompt)

    def _run(self, prompt, **options):
        if "decoder_input_ids" in options:
            options["decoder_input_ids"] = torch.tensor([options["decoder_input_ids"]])
        ids = torch.tensor([prompt])
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **options)


def assert_same_beams(result, expected, tolerance=1e-4):
    """`expected` holds the tokens and score of each sequence."""
    assert [sequence.tokens for sequence in result.sequences] == [tokens for tokens, _ in expected]
    scores = [score for _, score in expected]
    assert [sequence.score for sequence in result.sequences] == pytest.approx(scores, rel=tolerance, abs=tolerance)


def assert_same_results(device, results, expected):
    """A CPU promises the same bits however the work is batched, and a GPU the same tokens, near-ties aside."""
    if device == "cpu":
        assert results == expected
    for result, other in zip(results, expected, strict=True):
        for own, same in zip(result.sequences, other.sequences, strict=True):
            assert (own.tokens, own.finish_reason) == (same.tokens, same.finish_reason)
            assert own.log_probs == pytest.approx(same.log_probs, abs=2e-4)
