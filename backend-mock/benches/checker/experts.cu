// The dispatch and combine of a mixture of experts. A block takes a token, and each choice has a slot of its own.
#include "symgpu.cuh"

using namespace symgpu;

constexpr u32 TOKENS = 128, TOP = 8, CHUNKS = 7168 * 2 / 16, EXPERTS_PER_RANK = 32;

__device__ inline u32 slot(u32 rank, u32 choice) { return ((rank * TOKENS + blockIdx.x) * TOP + choice) * CHUNKS; }

// Sends each token to the ranks of its experts.
SYMGPU_KERNEL void dispatch(Symmetric<uint4> inbox, const uint4* tokens, const u32* experts, u32 rank) {
  for (u32 chunk = threadIdx.x; chunk < CHUNKS; chunk += blockDim.x) {
    uint4 values = tokens[blockIdx.x * CHUNKS + chunk];
    for (u32 choice = 0; choice < TOP; ++choice) {
      inbox.peer(experts[blockIdx.x * TOP + choice] / EXPERTS_PER_RANK)[slot(rank, choice) + chunk] = values;
    }
  }
}

// Fetches each token's copies, and sums them with the experts' numbers as weights.
SYMGPU_KERNEL void combine(Symmetric<uint4> inbox, uint4* out, const u32* experts, u32 rank) {
  for (u32 chunk = threadIdx.x; chunk < CHUNKS; chunk += blockDim.x) {
    uint4 sum = {};
    for (u32 choice = 0; choice < TOP; ++choice) {
      u32 expert = experts[blockIdx.x * TOP + choice];
      uint4 values = inbox.peer(expert / EXPERTS_PER_RANK)[slot(rank, choice) + chunk];
      sum = {sum.x + expert * values.x, sum.y + expert * values.y, sum.z + expert * values.z, sum.w + expert * values.w};
    }
    out[blockIdx.x * CHUNKS + chunk] = sum;
  }
}
