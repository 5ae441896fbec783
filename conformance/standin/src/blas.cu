// The stand-in's multiply: a thread for each element, on matrices that are stored column by column.
#include "symgpu/platform.cuh"

using namespace symgpu;

// Steps are in elements.
struct Matrix {
  u64 address, type, row_step, column_step, batch_step;
};

struct Multiply {
  Matrix a, b, c, d, bias, aux;
  u64 m, n, k, epilogue;
  float alpha, beta;
};

SYMGPU_FN u64 index(const Matrix& it, u64 row, u64 column) {
  return blockIdx.y * it.batch_step + row * it.row_step + column * it.column_step;
}

SYMGPU_FN float load(const Matrix& it, u64 row, u64 column) {
  if (it.type == 0) return reinterpret_cast<const float*>(it.address)[index(it, row, column)];
  u16 bits = reinterpret_cast<const u16*>(it.address)[index(it, row, column)];
  float value = bit_cast<float>(u32(bits) << 16);
  if (it.type == 2) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

SYMGPU_FN void store(const Matrix& it, u64 row, u64 column, float value) {
  if (it.type == 0) {
    reinterpret_cast<float*>(it.address)[index(it, row, column)] = value;
    return;
  }
  u16 bits = (bit_cast<u32>(value) + 0x8000) >> 16;
  if (it.type == 2) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  reinterpret_cast<u16*>(it.address)[index(it, row, column)] = bits;
}

SYMGPU_KERNEL void multiply(Multiply it) {
  u32 at = blockIdx.x * blockDim.x + threadIdx.x, row = at % u32(it.m), column = at / u32(it.m);
  if (column >= it.n) return;
  float x = 0;
#pragma unroll 1
  for (u64 step = 0; step < it.k; step++) x += load(it.a, row, step) * load(it.b, step, column);
  x *= it.alpha;
  if (it.beta != 0) x += it.beta * load(it.c, row, column);
  if (it.epilogue & 4) x += load(it.bias, row, 0);
  if (it.epilogue & 128) store(it.aux, row, column, x);
  if (it.epilogue & 2) x = greater(x, 0);
  if (it.epilogue & 32) x /= 1 + __expf(-1.5957691f * (x + 0.044715f * x * x * x));
  store(it.d, row, column, x);
}
