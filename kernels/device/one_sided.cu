// One-sided operations on a stream. The host has checked the peer and found its addresses.
#include "symgpu.cuh"

using namespace symgpu;

// One block.
SYMGPU_KERNEL void put_with_signal(u8* to, const u8* from, u64 bytes, u64* word, SignalOp op, u64 value) {
  await_previous_kernel();
  admit_next_kernel();
  detail::copy_share(to, from, bytes, threadIdx.x, blockDim.x);
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (op == SignalOp::Add) {
    fetch_add_release<detail::GUARDED>(word, value);
  } else {
    signal_set(word, value);
  }
}

// As `put_with_signal` with an add, for a team that has no native atomics.
SYMGPU_KERNEL void put_with_locked_add(Team team, u8* to, const u8* from, u64 bytes, Symmetric<u64> word, u64 value,
                                       u32 peer) {
  detail::copy_share(to, from, bytes, threadIdx.x, blockDim.x);
  signal<By::Block>(team, word, SignalOp::Add, value, peer);
}

// In bytes. The threads along x share a row, and those along y take different rows.
SYMGPU_KERNEL void copy_rows(u8* to, const u8* from, Rows rows) {
  u32 first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (u64 row = blockIdx.y * blockDim.y + threadIdx.y; row < rows.count; row += gridDim.y * blockDim.y) {
    detail::copy_share(to + row * rows.to_stride, from + row * rows.from_stride, rows.length, first, step);
  }
}

// One thread.
SYMGPU_KERNEL void wait_for_signal(Team team, const u64* word, Compare compare, u64 operand) {
  await_previous_kernel();
  wait(team, word, compare, operand);
}

// One block. The last slot is kept for this.
SYMGPU_KERNEL void stream_barrier(Team team) {
  await_previous_kernel();
  barrier(team, BARRIER_SLOTS - 1);
}
