// The 16-bit and 8-bit float types, through CUDA's headers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common.cuh"

using bf16 = __nv_bfloat16;
using bf16x2 = __nv_bfloat162;

EACH(half_fma, __half, __half, __hfma(x, y, __hneg(z))) // in=f16 out=f16
EACH(half_divide, __half, __half, __hdiv(x, y)) // in=f16 out=f16 ulps=1
EACH(half_exp, __half, __half, hexp(x)) // in=f16 out=f16 ulps=1
EACH(half_extremes, __half, __half, __hmax(__hmin(x, y), __habs(z))) // in=f16 out=f16
EACH(half_pairs, __half2, __half2, __hfma2(__lowhigh2highlow(x), __hgt2(y, z), __hsub2_sat(x, z))) // in=f16 out=f16
EACH(half_from_single, float, __half2, __halves2half2(__float2half_rd(x), __float2half(y))) // in=f32 out=f16
EACH(half_from_double, double, __half, __double2half(x)) // in=f64 out=f16 ulps=0
EACH(half_to_integers, __half, int, __half2int_rn(x) ^ __half2short_rz(y) ^ __half2ushort_ru(z)) // in=f16
EACH(brain_fma, bf16, bf16, __float2bfloat16(fmaf(__bfloat162float(x), __bfloat162float(y), 1.0f))) // in=bf16 out=bf16
EACH(brain_pairs, bf16x2, bf16x2, __hmax2(__hadd2(x, y), z)) // in=bf16 out=bf16
EACH(brain_from_single, float, bf16x2, __floats2bfloat162_rn(x, y)) // in=f32 out=bf16
EACH(fp8_from_single, float2, u16, __nv_cvt_float2_to_fp8x2(x, __NV_SATFINITE, __NV_E4M3)) // in=f32 out=u16
EACH(fp8_unsaturated, float, u8, __nv_cvt_float_to_fp8(x, __NV_NOSAT, __NV_E5M2)) // in=f32 out=u8
EACH(fp8_to_half, u8, __half, __half(__nv_cvt_fp8_to_halfraw(x, y & 1 ? __NV_E4M3 : __NV_E5M2))) // in=u8 out=f16

KERNEL(half_atomics, __half, __half) { // in=f16.small out=f16
  atomicAdd(out + me() % 64, a[me()]);
  atomicAdd(reinterpret_cast<__half2*>(out + 64) + me() % 64, __halves2half2(b[me()], c[me()]));
}
