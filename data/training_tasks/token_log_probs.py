import torch
import torch.nn as nn
import torch.nn.functional as F

TOKENS = 16
VOCABULARY = 256
TEMPERATURE = 0.7
WORKLOADS = [{"TOKENS": 16, "VOCABULARY": 256}, {"TOKENS": 37, "VOCABULARY": 300}, {"TOKENS": 32, "VOCABULARY": 1024}]


class Model(nn.Module):
    """The log-probability of each sampled token, and the entropy of its distribution, as a policy gradient needs."""

    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, logits, tokens):
        log_probs = F.log_softmax(logits / self.temperature, dim=-1)
        return log_probs.gather(1, tokens[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(dim=-1)


def get_inputs():
    return [torch.randn(TOKENS, VOCABULARY), torch.randint(0, VOCABULARY, (TOKENS,))]


def get_init_inputs():
    return [TEMPERATURE]
