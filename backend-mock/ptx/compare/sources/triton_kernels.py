"""Compiles Triton kernels to PTX, into the folder given as the only argument."""

# Triton's kernels are a language of their own, in which annotations have a meaning.
# mypy: disable-error-code="no-untyped-def, misc"

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def places():
    return tl.program_id(0) * 1024 + tl.arange(0, 1024)


@triton.jit
def tile():
    return tl.program_id(0) * 1024 + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]


@triton.jit
def masked_add(a, b, c, out):
    i = places()
    tl.store(out + i, tl.load(a + i, i < 3001, 1.0) + tl.load(b + i, i % 3 != 0, 2.0), i < 4000)


@triton.jit
def fused(a, b, c, out):
    i = places()
    tl.store(out + i, tl.maximum(tl.fma(tl.load(a + i), tl.load(b + i), tl.load(c + i)), 0.0))


@triton.jit
def softmax(a, b, c, out):
    x = tl.load(a + places())
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(out + places(), powers / tl.sum(powers, 0))


@triton.jit
def layer_norm(a, b, c, out):
    x = tl.load(a + places()).to(tl.float32)
    x -= tl.sum(x, 0) / 1024
    tl.store(out + places(), x * tl.rsqrt(tl.sum(x * x, 0) / 1024 + 1e-5) * tl.load(b + places()))


@triton.jit
def gelu(a, b, c, out):
    x = tl.load(a + places())
    tl.store(out + places(), 0.5 * x * (1 + tl.erf(x * 0.70710678)))


@triton.jit
def row_and_column_sums(a, b, c, out):
    x, i = tl.load(a + tile()), tl.program_id(0) * 64 + tl.arange(0, 32)
    tl.store(out + i, tl.sum(x, 0))
    tl.store(out + 32 + i, tl.sum(x, 1))


@triton.jit
def transpose(a, b, c, out):
    tl.store(out + tile(), tl.trans(tl.load(a + tile())))


@triton.jit
def argmax(a, b, c, out):
    tl.store(out + tl.program_id(0) * 32 + tl.arange(0, 32), tl.argmax(tl.load(a + tile()), 1))


@triton.jit
def cumulative_sum(a, b, c, out):
    tl.store(out + places(), tl.cumsum(tl.load(a + places()), 0))


@triton.jit
def sort(a, b, c, out):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + i, tl.sort(tl.load(a + i)))


@triton.jit
def dropout(a, b, c, out):
    tl.store(out + places(), tl.where(tl.rand(1234, places()) > 0.3, tl.load(a + places()), 0.0))


@triton.jit
def gather_and_count(a, b, c, out):
    x = tl.load(a + (tl.load(b + places()) & 4095))
    tl.atomic_add(out + (x & 63), x // 7)
    tl.atomic_max(out + 64 + (x & 7), x)


@triton.jit
def histogram(a, b, c, out):
    tl.store(out + tl.program_id(0) * 64 + tl.arange(0, 64), tl.histogram(tl.load(a + places()) & 63, 64))


@triton.jit
def quantize(a, b, c, out):
    x = tl.load(a + places())
    tl.store(out + places(), x.to(tl.float8e4nv).to(tl.float32) + x.to(tl.bfloat16).to(tl.float32))


@triton.jit
def matmul_without_tensor_cores(a, b, c, out):
    total = tl.zeros((32, 32), tl.float32)
    for step in range(3):
        left, right = tl.load(a + step * 1024 + tile()), tl.load(b + step * 1024 + tile())
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + tile(), total)


CASES = [
    (masked_add, "fp32", "in=f32 out=f32"),
    (masked_add, "bf16", "in=bf16 out=bf16"),
    (fused, "fp16", "in=f16 out=f16"),
    (fused, "fp64", "in=f64 out=f64 ulps=0"),
    (softmax, "fp32", "in=f32.moderate out=f32 ulps=8"),
    (layer_norm, "fp16", "in=f16.moderate out=f16 ulps=1"),
    (gelu, "fp32", "in=f32.moderate out=f32 ulps=4 abs=5e-7"),
    (row_and_column_sums, "fp32", "in=f32.moderate out=f32"),
    (transpose, "fp16", "in=f16 out=f16"),
    (transpose, "i32", ""),
    (argmax, "i32", ""),
    (cumulative_sum, "fp32", "in=f32.moderate out=f32"),
    (cumulative_sum, "i64", "in=u64 out=u64"),
    (sort, "i32", ""),
    (dropout, "fp32", "in=f32 out=f32"),
    (gather_and_count, "i32", ""),
    (histogram, "i32", ""),
    (quantize, "fp32", "in=f32 out=f32"),
    (matmul_without_tensor_cores, "fp32", "in=f32.moderate out=f32"),
]


def write(number: int) -> None:
    function, element, settings = CASES[number]
    signature = dict.fromkeys(["a", "b", "c", "out"], f"*{element}")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    options = {"num_warps": 4, "enable_fp_fusion": False, "ptx_version": 87}
    compiled = triton.compile(ASTSource(function, signature, {}, aligned), GPUTarget("cuda", 90, 32), options)
    path = Path(sys.argv[1]) / f"triton-{function.__name__}-{element}.ptx"
    path.write_text(compiled.asm["ptx"])
    launch = f"block=128 shared={compiled.metadata.shared}"
    path.with_suffix(".cases").write_text(f"{compiled.metadata.name} {launch} {settings}\n")


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        list(pool.map(write, range(len(CASES))))
