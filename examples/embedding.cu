// Row r of the table lives on rank r modulo the team's size. A block handles one index of the batch.
#include "symgpu.cuh"

using namespace symgpu;

SYMGPU_KERNEL void look_up(Team team, Symmetric<float> table, const u32* indices, float* rows, u32 width) {
  u32 row = indices[blockIdx.x];
  get<By::Block>(team, rows + blockIdx.x * width, table + u64(row / team.size) * width, width, row % team.size);
}

// The loss is half the squared distance of each row from 1, so its gradient is the row minus 1.
SYMGPU_KERNEL void descend(Team team, Symmetric<float> table, const u32* indices, const float* rows, u32 width,
                           float rate) {
  u32 row = indices[blockIdx.x];
  for (u32 column = threadIdx.x; column < width; column += blockDim.x) {
    float gradient = rows[blockIdx.x * width + column] - 1;
    atomic_add(team, table + (u64(row / team.size) * width + column), -rate * gradient, row % team.size);
  }
}
