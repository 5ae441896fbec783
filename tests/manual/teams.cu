#include "symgpu.cuh"
using namespace symgpu;

SYMGPU_KERNEL void pass_on(Team team, Symmetric<float> inbox, const float* message, u64 len, Symmetric<u64> arrived) {
  u32 next = (team.rank + 1) % team.size;
  if (!put_signal<By::Block>(team, inbox, message, len, arrived, SignalOp::Add, 1, next)) return;
  if (!wait_signal<By::Block>(team, arrived, Compare::AtLeast, 1)) return;
}
