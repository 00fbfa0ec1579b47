import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from moco import Queue, info_nce
from moco.losses import tiles
from moco.losses.infonce import info_nce_terms
from moco.losses.logits import spread, unit
from tests.helpers import finish, start


def textbook(queries, keys, negatives, temperature, ids=None, negative_ids=None, weights=None):
    similarity = queries @ negatives.T * (1 if weights is None else weights)
    if ids is not None:
        similarity = similarity.masked_fill((ids[:, None] == negative_ids) & (ids[:, None] >= 0), -math.inf)
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), similarity], 1) / temperature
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
    assert_matches_textbook(info_nce, tensors, temperature, {}, tolerance)
    assert_matches_textbook(info_nce, tensors, temperature, options, tolerance)


def test_the_pass_by_rows_matches_the_textbook(monkeypatch):
    monkeypatch.setattr(tiles, "_BLOCK_ELEMENTS", 200)

    def by_rows(*arguments, ids, negative_ids, weights):
        def keep(_, rows):
            return (ids[rows, None] != negative_ids) | (negative_ids < 0)

        return info_nce_terms(*arguments, weights=weights, keep=keep)[0].mean()

    tensors, options = problem(13, 50)
    assert_matches_textbook(by_rows, tensors, 0.1, options, 1e-11)


def test_a_query_whose_negatives_are_all_masked_has_no_loss():
    tensors, _ = problem(2, 5)
    options = {"ids": torch.tensor([3, 4]), "negative_ids": torch.full((5,), 3)}
    assert info_nce_terms(*tensors, 0.1, **options)[0][0] == 0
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


def check_kernel(device):
    from moco.losses.kernel import fused

    for batch, count, dim in ((70, 600, 24), (3, 1, 128)):
        (queries, _, negatives), options = problem(batch, count, dim, torch.float32, device)
        options["ids"][0] = options["negative_ids"][0] = 3
        for extras in (options.values(), (None, None, None)):
            expected = tiles.by_columns(queries / 0.07, negatives, *extras)
            torch.testing.assert_close(fused(queries / 0.07, negatives, *extras), expected, atol=1e-4, rtol=1e-4)


def test_the_triton_kernel_matches_the_tiles_under_its_interpreter():
    pytest.importorskip("triton")
    script = "from tests.losses.test_infonce import check_kernel; check_kernel('cpu'); print('same')"
    assert "same" in finish(start("-c", script, TRITON_INTERPRET="1"))


@pytest.mark.parametrize("precision", ["tf32", "tf32x3"])
def test_the_triton_kernel_compiles_within_the_shared_memory_of_any_ampere_card(precision, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from moco.losses import kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"MASKED": True, "WEIGHTED": True, "PRECISION": precision, "WIDTH": 128}
    constants |= {"ROWS": kernel.BLOCK_QUERIES[precision], "COLUMNS": kernel.BLOCK_NEGATIVES}
    kinds = ["*fp32"] * 2 + ["*i64"] * 2 + ["*fp32"] * 4 + ["i32"] * 4 + ["constexpr"] * 6
    source = triton.compiler.ASTSource(
        kernel.softmax_kernel, dict(zip(kernel.softmax_kernel.arg_names, kinds)), constants
    )
    target = triton.backends.compiler.GPUTarget("cuda", 86, 32)
    assert triton.compile(source, target, {"num_stages": 2}).metadata.shared <= 99 * 1024
