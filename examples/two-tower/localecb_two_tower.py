"""The dot product of a tower over the request and a tower over the item."""

import torch
from pydantic import PositiveInt
from torch import nn

from localecb.rankers.torch_ranker import TorchRanker, TorchSettings


class Towers(nn.Module):
    def __init__(self, embedding_size, context_size, width):
        super().__init__()
        self.request_tower = nn.Sequential(
            nn.Linear(embedding_size + context_size, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.item_tower = nn.Linear(embedding_size, width)

    def forward(self, user_embedding, item_embedding, context):
        request = self.request_tower(torch.cat([user_embedding, context], dim=1))
        return (request * self.item_tower(item_embedding)).sum(dim=1)


class TwoTower(TorchRanker):
    name = "two-tower"
    tuning_space = {"width": {"choice": [8, 16, 32]}}

    class Settings(TorchSettings):
        width: PositiveInt = 16
        """Length of each tower's output."""

    def build_module(self, embedding_size, context_size):
        return Towers(embedding_size, context_size, self.settings.width)
