// The device header's arithmetic, as a user's kernels call it.
#include "symgpu.cuh"

using namespace symgpu;

SYMGPU_KERNEL void convert(const float* values, F16* halves, BF16* brains, float* sums) {
  u32 at = thread_index();
  halves[at] = values[at];
  brains[at] = BF16(values[at]);
  sums[at] = halves[at] + brains[at];
  brains[at] *= 2.0f;
}

// Five results for each thread.
SYMGPU_KERNEL void reduce(const float* values, double* results) {
  float value = values[thread_index()];
  results += 5 * thread_index();
  results[0] = shuffle(BF16(value), 1, warp_lanes());
  results[1] = warp_reduce(Operation::Max, i32(value));
  results[2] = block_reduce(Operation::Sum, value);
  results[3] = block_reduce(Operation::Min, value);
  results[4] = block_reduce(Operation::Mean, double(value));
}
