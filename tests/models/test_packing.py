"""Packed texts against the same texts, padded."""

import numpy as np
import pytest
import torch
import transformers

from moco.models.packing import _AFTER_PADDING, starts
from moco.models.text import TextBackbone

LENGTHS = torch.tensor([20, 3, 7, 9, 2, 11, 4, 5])


def backbone_and_inputs(kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    settings = transformers.AutoConfig.for_model(kind, vocab_size=30, initializer_range=0.5, **sizes)
    settings.update({name: 0.0 for name in settings.to_dict() if "dropout" in name})
    settings.save_pretrained(kind)
    present = torch.arange(24) < LENGTHS[:, None]
    tokens = torch.where(present, torch.randint(5, 30, present.shape), settings.pad_token_id or 0)
    return TextBackbone(kind, False, ["mean", "cls", "lasttoken"]), torch.stack([tokens, present.long()], -1)


@pytest.mark.parametrize("kind", [*_AFTER_PADDING, "albert"])
def test_packing_changes_neither_features_nor_gradients(kind):
    backbone, inputs = backbone_and_inputs(kind)
    shapes, results, packs = [], [], backbone._packs
    assert packs == (kind in _AFTER_PADDING) or kind == "mpnet"  # early releases of transformers 5 refuse its mask
    backbone.model.register_forward_pre_hook(
        lambda _, __, named: shapes.append(named["input_ids"].shape), with_kwargs=True
    )
    for training in (True, False):
        features = backbone.train(training)(inputs)
        learnt = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        results.append([features, *torch.autograd.grad(features.sin().sum(), learnt)])
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)
    assert shapes == [(2, 32) if packs else (8, 20), (8, 20)]


@pytest.mark.parametrize("fault", ["refuses", "ignores"])
def test_a_model_that_cannot_take_the_mask_is_padded(fault):
    def without_mask(model, given, named):
        if "position_ids" not in named:
            return None
        if fault == "refuses":
            raise ValueError("Wrong shape for attention_mask")
        return given, named | {"attention_mask": None}

    backbone, inputs = backbone_and_inputs("mpnet")
    backbone.model.register_forward_pre_hook(without_mask, with_kwargs=True)
    torch.testing.assert_close(backbone.train()(inputs), backbone.eval()(inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_mask_holds_in_half_precision(dtype):
    backbone, inputs = backbone_and_inputs("bert")
    with torch.autocast("cpu", dtype):
        packed = backbone.train()(inputs)
    assert torch.cosine_similarity(packed, backbone.eval()(inputs)).min() > 0.99


def test_texts_neither_overlap_nor_leave_their_row_and_fill_it_well():
    lengths = np.random.default_rng(0).integers(5, 60, 64)
    begin = starts(lengths, 100)
    places = np.concatenate([np.arange(start, start + length) for start, length in zip(begin, lengths)])
    assert len(set(places)) == len(places) > 0.95 * places.max() and (begin % 100 + lengths <= 100).all()
