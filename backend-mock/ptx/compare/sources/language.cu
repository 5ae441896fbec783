// C++ as ordinary kernels use it, one thread at a time.
#include "common.cuh"

EACH(divide_by_constants, int, int, x / 7 + y % 1000 + (u32)z / 641u)
EACH(divide_wide, u64, u64, x / (y | 1) + (u64)((i64)z % (i64)(y >> 40 | 2))) // in=u64 out=u64
EACH(narrow_signed, signed char, short, (short)(x * y + (z >> 2))) // in=u8 out=u16
EACH(narrow_unsigned, u16, u8, (u8)((x > y ? x - y : y / (z | 1)) >> 3)) // in=u16 out=u8
EACH(count_bits, u64, u32, __popcll(x) + 100 * __clzll(y) + 10000 * __ffsll(z) + __brev(x)) // in=u64
EACH(mix_bytes, u32, u32, __byte_perm(x, y, z & 0x7777) ^ __funnelshift_l(x, y, z) ^ __umulhi(x, z))
EACH(averages, int, u32, (u32)__hadd(x, y) + __urhadd(y, z) + __usad(x, y, z) + __umul24(x, z))
EACH(packed_bytes, u32, u32, __vadd4(x, y) ^ __vmaxs2(y, z) ^ __vcmpltu4(x, z) ^ __vabsdiffu4(x, y))
EACH(saturating_lanes, u32, u32, __vaddss4(x, y) + __vsubus2(y, z) + __vsadu4(x, z) + __vavgs4(x, y))

KERNEL(collatz, u32, u32) {
  u32 steps = 0;
  for (u64 n = a[me()] % 500 + 1; n != 1; ++steps) n = n & 1 ? 3 * n + 1 : n / 2;
  out[me()] = steps;
}

KERNEL(nested_breaks, u32, u32) {
  u32 h = a[me()];
  for (u32 i = 0; i < 9; ++i) {
    for (u32 j = i; j < (b[me()] & 15); ++j) {
      h = h * 33 + j;
      if (h % 5 == 0) continue;
      if (h % 7 == 0) break;
      if (h % 31 == 0) goto done;
      h ^= c[j];
    }
    if (h % 53 == 0) return;
  }
done:
  out[me()] = h;
}

KERNEL(state_machine, u32, u32) {
  u32 h = a[me()], program = b[me()];
  for (int step = 0; step < 8; ++step, program >>= 4) {
    switch (program & 15) {
      case 0: h += 17; break;
      case 1: h ^= c[step]; break;
      case 2: h *= 3; [[fallthrough]];
      case 3: h = h << 5 | h >> 27; break;
      case 4: h -= a[step]; break;
      case 5: h = ~h; break;
      case 6: h /= 3; break;
      case 7: h |= 64; break;
      case 8: h = __brev(h); break;
      case 9: h += b[h & 255]; break;
      case 10: h %= 1000003; break;
      default: h += step;
    }
  }
  out[me()] = h;
}

KERNEL(sort_local_array, int, int) {
  int v[12];
  for (int i = 0; i < 12; ++i) {
    int x = a[12 * me() + i], j = i;
    for (; j > 0 && v[j - 1] > x; --j) v[j] = v[j - 1];
    v[j] = x;
  }
  out[me()] = v[(u32)b[me()] % 12];
}

__device__ __noinline__ u32 partitions(u32 n, u32 largest) {
  if (n == 0) return 1;
  u32 count = 0;
  for (u32 part = 1; part <= min(n, largest); ++part) count += partitions(n - part, part);
  return count;
}
EACH(recursion, u32, u32, partitions(x % 6, y % 5 + 1)) // grid=1

__device__ __noinline__ u32 odd(u32 n, u32* trail);
__device__ __noinline__ u32 even(u32 n, u32* trail) {
  u32 mine = *trail * 3 + n;
  return n ? odd(n - 1, &mine) + mine : mine;
}
__device__ __noinline__ u32 odd(u32 n, u32* trail) {
  *trail ^= n;
  return n ? 2 * even(n - 1, trail) : 7;
}
EACH(mutual_recursion, u32, u32, even(x % 6, &y))

struct Record {
  char tag;
  double weight;
  short parts[5];
  u64 key;
};
__device__ __noinline__ Record update(Record r, signed char k, bool flip) {
  r.parts[(u8)k % 5] ^= k;
  r.weight = flip ? -r.weight : r.weight * 0.5;
  r.key += r.tag;
  return r;
}
KERNEL(struct_by_value, u32, u64) { // out=u64
  u32 x = a[me()];
  Record r{char(x & 127), double(x), {1, 2, 3, short(x), 5}, u64(x) << 20};
  r = update(update(r, b[me()], x & 1), c[me()], x & 2);
  out[me()] = r.key + i64(r.weight) + r.parts[x % 5];
}

__device__ u32 plus(u32 x, u32 y) { return x + y; }
__device__ u32 times(u32 x, u32 y) { return x * y; }
__device__ u32 larger(u32 x, u32 y) { return max(x, y); }
__device__ u32 (*operators[])(u32, u32) = {plus, times, larger};
EACH(function_pointers, u32, u32, operators[z % 3](x, y))

struct Shape {
  __device__ virtual u32 area(u32 scale) const { return scale; }
};
struct Square : Shape {
  u32 side;
  __device__ u32 area(u32 scale) const override { return side * side * scale; }
};
struct Strip : Shape {
  u32 length;
  __device__ u32 area(u32 scale) const override { return length + scale; }
};
__device__ __noinline__ u32 measure(const Shape& shape, u32 scale) { return shape.area(scale); }
KERNEL(virtual_calls, u32, u32) {
  Square square;
  Strip strip;
  square.side = strip.length = a[me()];
  out[me()] = measure(b[me()] & 1 ? static_cast<Shape&>(square) : strip, c[me()]);
}

__constant__ short steps[2][4] = {{-3, 5, 700, -9}, {11}};
__constant__ float scales[3] = {0.5f, -1.25f, 3e10f};
__device__ const char text[] = "symmetric";
__device__ const char* tail = text + 3;
EACH(module_variables, u32, float, steps[x & 1][y & 3] * scales[z % 3] + tail[x % 6]) // out=f32

KERNEL(wide_integers, u64, u64) { // in=u64 out=u64
  unsigned __int128 product = (unsigned __int128)a[me()] * b[me()] + c[me()];
  product -= (unsigned __int128)c[me()] << (a[me()] & 63);
  out[me()] = u64(product >> 64) ^ u64(product);
}

KERNEL(vectors, uint4, uint4) {
  uint4 v = a[me()];
  uchar4 bytes = reinterpret_cast<const uchar4*>(b)[me()];
  short2 pair = reinterpret_cast<const short2*>(c)[me()];
  out[me()] = make_uint4(v.w + bytes.x, v.z * bytes.w, v.y + pair.x, __ldg(&c[me()].y) ^ pair.y);
}

KERNEL(unaligned_copy, u8, u8) { // in=u8 out=u8
  memcpy(out + 13 * me(), a + (b[me()] & 63), c[me()] % 14);
}

__device__ __noinline__ void bump(u32* anywhere, u32 by) { *anywhere += by; }
KERNEL(generic_pointers, u32, u32) {
  __shared__ u32 tile[256];
  u32 own = 5;
  tile[threadIdx.x] = 6;
  u32* places[] = {&own, &tile[threadIdx.x], &out[me()]};
  u32* place = places[a[me()] % 3];
  bump(place, b[me()]);
  out[me()] += 3 * own + 7 * tile[threadIdx.x] + 11 * __isShared(place) + 13 * __isGlobal(place);
}

KERNEL(three_dimensions, u32, u32) { // grid=2,3,2 block=5,3,7
  u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  u32 thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  u32 lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  out[block * 105 + thread] = a[thread] + threadIdx.y * 1000 + blockIdx.z * 77 + gridDim.z * blockDim.z + lane;
}
