// The maths library. Its functions start from approximate instructions, whose last bits differ between
// the GPU and the interpreter. A tolerance is at most twice the function's documented error.
#include "common.cuh"

EACH(single_exp, float, float, expf(x)) // in=f32 out=f32 ulps=4
EACH(single_log, float, float, logf(x)) // in=f32 out=f32
EACH(single_sin, float, float, sinf(x)) // in=f32 out=f32
EACH(single_tan, float, float, tanf(x)) // in=f32 out=f32 ulps=4
EACH(single_pow, float, float, powf(x, y)) // in=f32 out=f32 ulps=4
EACH(single_tanh, float, float, tanhf(x)) // in=f32 out=f32 ulps=4
EACH(single_erf, float, float, erff(x)) // in=f32 out=f32 ulps=4
EACH(single_atan2, float, float, atan2f(x, y)) // in=f32 out=f32 ulps=4
EACH(single_cbrt, float, float, cbrtf(x)) // in=f32 out=f32 ulps=2
EACH(single_fmod, float, float, fmodf(x, y)) // in=f32 out=f32
EACH(single_hypot, float, float, hypotf(x, y)) // in=f32 out=f32 ulps=4
EACH(single_roundings, float, float, roundf(x) + floorf(y) * rintf(z)) // in=f32 out=f32
EACH(single_root_ratio, float, float, __fsqrt_rn(x) / y) // in=f32 out=f32
EACH(single_scale, float, float, ldexpf(x, int(y) % 300)) // in=f32 out=f32
EACH(single_next, float, float, nextafterf(x, y)) // in=f32 out=f32
EACH(single_directed, float, float, __fmaf_ru(__fadd_rd(x, y), __fdiv_rz(y, z), __fsqrt_ru(z))) // in=f32 out=f32
EACH(single_clamps, float, float, fminf(fmaxf(x, y), __saturatef(z))) // in=f32 out=f32
EACH(single_fast_exp, float, float, __expf(x)) // in=f32.moderate out=f32 ulps=4
EACH(single_classes, float, u32, isnan(x) + 2 * isinf(y) + 4 * !!signbit(z) + 8 * isfinite(x) + 16 * (x < y)) // in=f32
EACH(double_exp, double, double, exp(x)) // in=f64 out=f64 ulps=0
EACH(double_log, double, double, log(x)) // in=f64 out=f64 ulps=2
EACH(double_cos, double, double, cos(x)) // in=f64 out=f64 ulps=0
EACH(double_pow, double, double, pow(x, y)) // in=f64 out=f64 ulps=2
EACH(double_asin, double, double, asin(x)) // in=f64 out=f64 ulps=2
EACH(double_erfc, double, double, erfc(x)) // in=f64 out=f64 ulps=4
EACH(double_rsqrt, double, double, rsqrt(x)) // in=f64 out=f64 ulps=2
EACH(double_remainder, double, double, remainder(x, y)) // in=f64 out=f64 ulps=0
EACH(double_to_integers, double, i64, __double2ll_rn(x) ^ __double2uint_rz(y) ^ __double2int_rd(z)) // in=f64 out=u64
EACH(integers_to_single, i64, float, __ll2float_ru(x) + float(u32(y)) - float(short(z))) // in=u64 out=f32

KERNEL(mandelbrot, double, u32) { // in=f64.moderate
  double re = 0, im = 0;
  u32 steps = 0;
  for (; steps < 50 && re * re + im * im < 4; ++steps) {
    double next = re * re - im * im + a[me()] / 2;
    im = 2 * re * im + b[me()] / 2;
    re = next;
  }
  out[me()] = steps;
}
