import numpy as np
import torch

from moco.evaluation import features
from moco.models.encoder import Encoder, Tower
from moco.models.text import TextBackbone
from tests.fixtures import tokens_of


def test_texts_are_encoded_in_their_order_with_little_padding(data, monkeypatch):
    monkeypatch.setattr(features, "_CPU_TOKENS", 128)
    lengths = np.random.default_rng(0).permutation([*range(1, 20)] * 4 + [200])
    tokens = tokens_of(["cat " * length for length in lengths], f"{data}/bert", 256)
    encoder = Encoder([Tower(TextBackbone(f"{data}/bert", True, ["mean"]), torch.nn.Identity())], 16, 1).eval()
    alone = torch.cat([encoder.embed(tokens(np.array([row]))) for row in range(len(lengths))])
    sizes = []
    encoder.tower(0).backbone.model.register_forward_hook(
        lambda model, inputs, output: sizes.append(output.last_hidden_state.shape[:2].numel())
    )
    torch.testing.assert_close(features.encode_items(encoder, tokens.items(), "backbone"), alone)
    assert sum(sizes[1:]) < 1.15 * tokens.lengths().sum() and sorted(sizes)[-2] <= 128
