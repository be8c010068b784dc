"""What a user passes to `--model module:function`."""

import torch
import torch.nn.functional as F
from torch import nn


def build_image_network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten())


class TokenNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(10, 8), nn.Linear(8, 8)

    def forward(self, tokens, scale):
        hidden = F.dropout(F.gelu(self.embedding(tokens)), 0.5, self.training)
        return {"logits": scale * self.linear(hidden)}


def build_token_network():
    return TokenNetwork(), torch.randint(10, (3, 7)), torch.tensor(2.0)


class SiteNetwork(nn.Module):
    """Four activations: fused directly, fused through an add, hooked, and with a second user."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))
        self.relu = nn.ReLU()
        self.norms[2].register_forward_hook(lambda module, args, output: None)

    def forward(self, x):
        x = self.relu(self.norms[0](x))
        x = self.relu(self.norms[1](x) + x)
        x = self.relu(self.norms[2](x))
        x = self.norms[3](x)
        return self.relu(x) * x


def build_nothing():
    return None
