"""Values computed in float64 from the published formulas."""

import math

import pytest
import torch
from pytorch_metric_learning import losses as reference

from moco import clip_loss, conpl, cpl, description_loss, in_batch, info_nce, moco_v3_loss, nt_xent, supcon
from moco.losses.candidates import Candidates, Selection, Tags, highest

POINTS = dict(zip("ABCDEFGH", [(1, 0), (0.8, 0.6), (0.6, 0.8), (0, 1), (-0.6, 0.8), (-1, 0), (0.8, -0.6), (0.6, -0.8)]))


def real(values):
    return torch.tensor(values, dtype=torch.float64)


def v(names):
    return real([POINTS[name] for name in names])


def n(digits):
    return torch.tensor([int(digit) for digit in digits])


def basic(temperature=0.2, **options):
    return info_nce(v("A"), v("B"), v("CDF"), temperature, **options)


def test_a_label_without_a_prototype_is_refused():
    with pytest.raises(ValueError, match="Label 3 has no row"):
        conpl(v("AB"), n("13"), v("CDE"))


def mined():
    hardest = Candidates(v("CDF"), Tags.of(v("CDF")), Tags.of(v("A")), selection=Selection(count=2, mined=True))
    return info_nce(v("A"), v("B"), hardest, 0.2)


VIEWS = real([(1, 2, 3), (1, 0, -1)]), real([(2, 3, 4), (2, 1, -1)])
EXAMPLES = {
    "infonce_0.07": (0.055854, lambda: basic(0.07)),
    "infonce_0.2": (0.326652, basic),
    "masked": (0.018271, lambda: basic(ids=n("1"), negative_ids=n("123"))),
    "mined": (0.326563, mined),
    "symmetric": (2.783425, lambda: sum(info_nce(v(q), v(k), v("CDFG"), 0.1) for q, k in (("AD", "BE"), ("BE", "AD")))),
    "moco_v3": (0.826096, lambda: moco_v3_loss((v("AD"), v("BE")), (v("GC"), v("CE")), 0.2)),
    "nt_xent_0.5": (0.262176, lambda: nt_xent(*VIEWS, 0.5)),
    "nt_xent_1": (0.560000, lambda: nt_xent(*VIEWS, 1)),
    "nt_xent_2": (0.796148, lambda: nt_xent(*VIEWS, 2)),
    "supcon": (0.981112, lambda: supcon(v("ABCDE"), n("00011"), 0.1)),
    "supcon_dropped": (1.380315, lambda: supcon(v("ABCDE"), n("00012"), 0.1)),
    "supcon_store": (4.758624, lambda: supcon(v("AD"), n("01"), 0.1, v("BCGE"), n("0011"))),
    "clip": (1.191290, lambda: clip_loss(v("AC"), v("BD"), real(math.log(1 / 0.07)))),
    "clip_clamped": (8.0, lambda: clip_loss(v("AC"), v("BD"), real(math.log(100)))),
    "simcse": (1.619977, lambda: in_batch(v("AC"), v("BD"), 0.05)),
    "ranking": (1.966551, lambda: in_batch(v("AC"), v("BDGE"), 1 / 20)),
    "cpl": (13.104848, lambda: cpl(v("AD"), n("01"), v("BCGE"), n("0011"))),
    "conpl": (1.169817, lambda: conpl(v("A"), n("0"), v("CBHD"))),
    "conpl_none_close": (0.598139, lambda: conpl(v("A"), n("0"), v("BCD"))),
    "descriptions": (0.609753, lambda: description_loss(v("A"), n("0"), v("BGCDEF"), n("001122"))),
    "age_0.9": (0.255669, lambda: basic(weights=0.9 ** real([1, 2, 3]))),
    "age_0.99999": (0.324622, lambda: basic(weights=0.99999 ** real([256, 128, 1]))),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_worked_example(name):
    expected, compute = EXAMPLES[name]
    assert float(compute()) == pytest.approx(expected, abs=1e-6)


def test_losses_agree_with_pytorch_metric_learning():
    first, second, stored = torch.nn.functional.normalize(torch.randn(3, 12, 5, dtype=torch.float64), dim=2)
    samples, labels = torch.arange(12), torch.arange(12) % 3
    contrastive, supervised = reference.NTXentLoss(0.3), reference.SupConLoss(0.3)
    close = torch.testing.assert_close
    close(nt_xent(first, second, 0.3), contrastive(torch.cat([first, second]), samples.repeat(2)))
    close(in_batch(first, second, 0.3), contrastive(first, samples, ref_emb=second, ref_labels=samples.clone()))
    close(supcon(first, labels, 0.3), supervised(first, labels))
    close(
        supcon(first, labels, 0.3, stored, labels), supervised(first, labels, ref_emb=stored, ref_labels=labels.clone())
    )
    own = contrastive(first[:1], samples[:1], ref_emb=torch.cat([second[:1], stored]), ref_labels=torch.arange(13))
    close(info_nce(first[:1], second[:1], stored, 0.3), own)
    nca = reference.NCALoss(softmax_scale=0.5)(first, labels, ref_emb=stored, ref_labels=labels.clone())
    close(description_loss(first, labels, stored, labels), nca)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: supcon(x, n("01"), 0.1),
        lambda x: supcon(x, torch.tensor([-1, -1]), 0.1),
        lambda x: supcon(x, n("01"), 0.1, x[:0], n("0")[:0]),
        lambda x: cpl(x, n("01"), v("C"), n("2")),
        lambda x: conpl(x, n("00"), v("C")),
        lambda x: description_loss(x, n("01"), v("CD"), n("00")),
        lambda x: nt_xent(x[:1], x[1:], 0.1),
        lambda x: info_nce(x, x.detach(), x[:0], 0.1),
    ],
)
def test_without_a_positive_or_a_negative_the_loss_is_zero_and_attached(loss):
    features = v("AB").requires_grad_()
    value = loss(features)
    value.backward()
    assert value.item() == pytest.approx(0, abs=1e-12)
    assert features.grad.abs().max() < 1e-12


def test_mining_breaks_ties_by_index_and_takes_all_if_few_are_eligible():
    scores = torch.tensor([[1.0, 2, 1, 1], [-math.inf, 0, -math.inf, -math.inf]])
    assert highest(scores, 2).int().tolist() == [[1, 1, 0, 0], [0, 1, 0, 0]]
