import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from moco import Queue, info_nce, plain_info_nce
from moco.losses import tiles
from moco.losses.candidates import Candidates, Selection, Tags
from moco.losses.logits import spread, unit


def textbook(queries, keys, negatives, temperature, ids=None, negative_ids=None, weights=None):
    similarity = queries @ negatives.T / temperature * (1 if weights is None else weights)
    if ids is not None:
        similarity = similarity.masked_fill((ids[:, None] == negative_ids) & (ids[:, None] >= 0), -math.inf)
    logits = torch.cat([(queries * keys).sum(1, keepdim=True) / temperature, similarity], 1)
    return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))


def problem(batch, count, dim=24, dtype=torch.float64, device="cpu"):
    tensors = [unit(torch.randn(rows, dim, dtype=dtype, device=device)) for rows in (batch, batch, count)]
    ids, negative_ids = (torch.randint(-1, 9, (rows,), device=device) for rows in (batch, count))
    return tensors, {"ids": ids, "negative_ids": negative_ids, "weights": torch.rand(count, dtype=dtype, device=device)}


def assert_matches_textbook(loss, tensors, temperature, options, tolerance):
    ours, exact = (
        [t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors] for dtype in (None, torch.float64)
    )
    value, expected = loss(*ours, temperature, **options), textbook(*exact, temperature, **options)
    found = [value, *torch.autograd.grad(value, ours[:2])]
    for a, b in zip(found, [expected, *torch.autograd.grad(expected, exact[:2])]):
        torch.testing.assert_close(a.double(), b, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-4)])
@pytest.mark.parametrize("temperature", [0.01, 0.2])
@pytest.mark.parametrize("count", [0, 1, 256, 777])
def test_value_and_gradient_match_the_textbook_across_tiles(monkeypatch, dtype, tolerance, temperature, count):
    monkeypatch.setattr(tiles, "_CPU_TILE_ELEMENTS", 1)
    tensors, options = problem(13, count, dtype=dtype)
    assert_matches_textbook(plain_info_nce, tensors, temperature, {}, tolerance)
    assert_matches_textbook(info_nce, tensors, temperature, {}, tolerance)
    assert_matches_textbook(info_nce, tensors, temperature, options, tolerance)


def test_a_query_whose_negatives_are_all_masked_has_no_loss():
    tensors, _ = problem(2, 5)
    options = {"ids": torch.tensor([3, 4]), "negative_ids": torch.full((5,), 3)}
    assert info_nce(tensors[0][:1], tensors[1][:1], tensors[2], 0.1, **options | {"ids": options["ids"][:1]}) == 0
    assert_matches_textbook(info_nce, tensors, 0.1, options, 1e-11)


def test_no_tensor_is_as_large_as_the_logits_or_the_queue():
    tensors, options = problem(128, 40_000, dim=64, dtype=torch.float32)
    queue, sizes = tensors[2].untyped_storage().data_ptr(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != queue:
                sizes.append(result.numel())
            return result

    with Watch():
        info_nce(tensors[0].requires_grad_(), *tensors[1:], 0.2, **options).backward()
    assert 0 < max(sizes) < tensors[2].numel() / 4


def test_the_queue_may_be_written_before_the_backward_pass():
    (queries, keys, negatives), _ = problem(4, 8, dtype=torch.float32)
    queue = Queue(8, 24)
    queue.add(negatives)
    loss = info_nce(queries.requires_grad_(), keys, queue.negatives, 0.2)
    queue.add(keys)
    expected = textbook(queries, keys, negatives, 0.2)
    torch.testing.assert_close(torch.autograd.grad(loss, queries), torch.autograd.grad(expected, queries))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_inputs_give_a_finite_float32_loss_at_a_low_temperature(dtype):
    tensors = [tensor.to(dtype) for tensor in problem(8, 300)[0]]
    with torch.autocast("cpu", dtype):
        loss = info_nce(*tensors, 0.01)
    assert loss.dtype == torch.float32
    assert float(loss) == pytest.approx(float(textbook(*(t.double() for t in tensors), 0.01)), rel=1e-5)
    assert unit(torch.zeros(1, 4, dtype=dtype)).isfinite().all()


def test_bad_arguments_are_named():
    tensors, options = problem(4, 8)
    with pytest.raises(ValueError, match="temperature"):
        info_nce(*tensors, 0)
    with pytest.raises(ValueError, match="shapes"):
        info_nce(*tensors[:2], tensors[2].T, 0.2)
    with pytest.raises(ValueError, match="together"):
        info_nce(*tensors, 0.2, ids=options["ids"])


def test_spread_is_the_mean_cosine_distance():
    features = torch.randn(9, 4, dtype=torch.float64)
    torch.testing.assert_close(spread(features), torch.pdist(unit(features)).square().mean() / 2)


@pytest.mark.parametrize("selection", [Selection(same_id=True), Selection(same_id=True, max_similarity=2)])
def test_a_learnt_temperature_gets_its_gradient_and_rows_not_yet_filled_do_not_count(monkeypatch, selection):
    monkeypatch.setattr(tiles, "_BLOCK_ELEMENTS", 200)
    (queries, keys, negatives), options = problem(13, 50)
    ids, stored, weights = options.values()
    tags = Tags.of(negatives, stored), Tags.of(queries, ids)
    candidates = Candidates(negatives, *tags, filled=torch.tensor(41), weights=weights, selection=selection)
    leaves = queries.requires_grad_(), keys.requires_grad_(), torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    ours = info_nce(queries, keys, candidates, leaves[2])
    expected = textbook(queries, keys, negatives[:41], leaves[2], ids, stored[:41], weights[:41])
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, leaves)) for loss in (ours, expected)))


def test_a_second_derivative_is_an_error():
    (queries, keys, negatives), _ = problem(4, 8)
    losses = [loss(queries.requires_grad_(), keys, negatives, 0.2) for loss in (info_nce, textbook)]
    ours, expected = (torch.autograd.grad(loss, queries, create_graph=True)[0] for loss in losses)
    torch.testing.assert_close(ours, expected)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ours.square().sum(), queries)


def test_it_compiles_as_one_graph():
    tensors, options = problem(13, 300, dtype=torch.float32)
    assert_matches_textbook(torch.compile(info_nce, backend="aot_eager", fullgraph=True), tensors, 0.1, options, 2e-4)
