import gc

import pytest
import torch

from tests.standin.run import Card


@pytest.fixture
def card():
    """The stand-in's accounts, from this test's start. It has 80 GB again afterwards."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    (card := Card()).reset()
    yield card
    card.reset()
