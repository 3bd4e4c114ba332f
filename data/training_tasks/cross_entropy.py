import torch
import torch.nn as nn
import torch.nn.functional as F

TOKENS = 16
VOCABULARY = 256
WORKLOADS = [{"TOKENS": 16, "VOCABULARY": 256}, {"TOKENS": 37, "VOCABULARY": 1003}, {"TOKENS": 32, "VOCABULARY": 2048}]


class Model(nn.Module):
    """The mean cross-entropy of logits against token ids. Tokens whose label is -100 do not count."""

    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=-100)


def get_inputs():
    labels = torch.randint(0, VOCABULARY, (TOKENS,))
    labels[1::5] = -100
    return [torch.randn(TOKENS, VOCABULARY), labels]


def get_init_inputs():
    return []
