"""transformers' answers, in float32, for one unpadded prompt."""

import torch
from transformers import AutoModelForCausalLM

torch.set_num_threads(1)  # a team of threads only slows such small models down


class Reference:
    def __init__(self, model):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")

    def generate(self, prompt, **options):
        return self._run(prompt, **options).sequences[0, len(prompt) :].tolist()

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

    def _run(self, prompt, **options):
        ids = torch.tensor([prompt])
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **options)
