"""The Triton kernels, as far as a CPU can take them: through the interpreter, and through the compiler."""

import itertools

import pytest
import torch

from moco.losses import tiles
from moco.models import grouped_norm
from moco.system import kernels, private
from tests.helpers import CPU, finish, start

triton = pytest.importorskip("triton")
LOSSES = [
    (24, "tf32x3", True, True),
    (128, "fp16", True, False),
    (128, "tf32", False, False),
    (300, "fp16", True, True),
]
LOSSES += [(1024, "tf32x3", False, True), (1024, "fp16", False, False)]
NORMS = [
    (5, torch.float32, 1, False, False),
    (100, torch.float32, 3, True, False),
    (20, torch.float32, 2, True, True),
    (64, torch.float16, 2, True, True),
]


def errors(found, expected):
    return [float((a.double() - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]


def check_kernels(device):
    """Each against float64."""
    for variant in LOSSES if device.type == "cuda" else LOSSES[:-1]:  # the interpreter is slow at the greatest width
        rounded = variant[1] == "fp16" or (variant[1] == "tf32" and device.type == "cuda")
        assert max(errors(*tiles.kernel_trial(device, *variant))) < (4e-3 if rounded else 2e-5), variant
    for variant in NORMS:
        assert max(errors(*grouped_norm.kernel_trial(device, *variant))) < (1e-5 if variant[1].itemsize == 4 else 1e-3)


def check_a_long_group_far_from_zero(device):
    from moco.models import norm_kernel

    input = (torch.randn(6, 40, 30, 50, device=device) + 300).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(2, 40, device=device)
    output, _ = norm_kernel.forward(input, weight, bias, None, None, None, 2, 0, 0.0, 1e-5, False)
    exact = [
        torch.batch_norm(part, weight.double(), bias.double(), None, None, True, 0, 1e-5, False)
        for part in input.double().chunk(2)
    ]
    assert output.stride() == input.stride() and errors([output], [torch.cat(exact)])[0] < 1e-4


def test_the_kernels_match_float64_under_the_interpreter():
    script = (
        "from tests.test_kernels import *; check_kernels(CPU); check_a_long_group_far_from_zero(CPU); print('same')"
    )
    assert "same" in finish(start("-c", script, TRITON_INTERPRET="1"))


def shared_memory(kernel, kinds, constants, capability):
    """As a launch compiles it, where pointers are known to be aligned."""
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature = dict(zip(kernel.arg_names, itertools.chain(kinds, itertools.repeat("constexpr"))))
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(kinds) if kind.startswith("*")}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), options).metadata.shared


@pytest.mark.parametrize(("capability", "kilobytes"), [(86, 99), (90, 227)], ids=["ampere", "hopper"])
def test_the_kernels_compile_within_the_shared_memory(capability, kilobytes, monkeypatch, tmp_path):
    from moco.data.views.crop_kernel import crop_kernel
    from moco.losses import kernel
    from moco.models import norm_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    used = []
    for dim, precision in itertools.product((128, 1024), ("fp16", "tf32", "tf32x3")):
        kinds = ["*fp32"] * 2 + ["*i64"] * 2 + ["*fp32", "*i64"] + ["*fp32"] * 3 + ["i32"] * 2
        constants = {"MASKED": True, "WEIGHTED": True, **kernel.layout(dim, precision)}
        used.append(shared_memory(kernel.softmax_kernel, kinds, constants, capability))
    for backward, added in itertools.product((False, True), repeat=2):
        constants = {"BACKWARD": backward, "RELU": True, "ADDED": added, **norm_kernel.layout(256)}
        kinds = ["*bf16"] * 4 + ["*fp32"] * 4 + ["i32"] * 3
        used.append(shared_memory(norm_kernel.sums_kernel, kinds, constants | {"SPANS": 128}, capability))
        kinds = ["*bf16"] * 2 + ["*fp32"] * 4 + ["*bf16", "i32", "i32"]
        used.append(shared_memory(norm_kernel.apply_kernel, kinds, constants, capability))
        kinds = ["*bf16"] + ["*fp32"] * 6 + ["fp32"] * 2 + ["i32"] * 4
        constants = {"BACKWARD": backward, "GROUPS": 8, "SPANS": 128}
        used.append(shared_memory(norm_kernel.statistics_kernel, kinds, constants, capability))
    constants = {"CHANNELS": 3, "BICUBIC": True, "PIXELS": 256}
    used.append(shared_memory(crop_kernel, ["*i64", "*u8", "i32"], constants, capability))
    assert max(used) <= kilobytes * 1024, used


@pytest.mark.parametrize(
    ("found", "message"), [(lambda: 1.001, ""), (lambda: 1.1, "disagrees"), (lambda: 1 / 0, "zero")]
)
def test_a_kernel_that_is_wrong_or_fails_is_named_and_not_used(found, message, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "has_triton", lambda device: True)
    trusted = kernels.trusted("trial", lambda device: ([torch.tensor(found())], [torch.tensor(1.0)]), CPU)
    assert trusted == (not message) and message in caplog.text


def test_private_operators_have_public_fallbacks(monkeypatch):
    from tests.helpers import take_steps, trainer

    cases = ["", "method.name=moco_v3 train.optimizer=lars"]
    expected = [take_steps(trainer(case, "train.lr=0.003"), 3)[-1]["loss"] for case in cases]
    for name in ("lerp_", "sub", "mul_", "add_", "norm", "copy_"):
        monkeypatch.delattr(torch, f"_foreach_{name}")
    monkeypatch.setattr(private, "_ONEDNN", False)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert [take_steps(trainer(case, "train.lr=0.003"), 3)[-1]["loss"] for case in cases] == pytest.approx(
        expected, 1e-4
    )
    assert not private.cpu_has_bf16()
