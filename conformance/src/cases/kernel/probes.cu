// The kernels of the device, memory, stream, event, graph and kernel cases.
#include "symgpu.cuh"

using namespace symgpu;

// Long enough for any correct backend, and shorter than a case's deadline.
constexpr u64 PATIENCE_NS = 20000000000ull;

SYMGPU_FN bool await_at_least(const u64* word, u64 value) {
  for (u64 start = now_ns(); load_acquire(word) < value;) {
    if (now_ns() - start > PATIENCE_NS) return false;
  }
  return true;
}

// Two of these do not commute, so the result shows the order in which they ran.
SYMGPU_KERNEL void step(u32* values, u64 count, u32 addend) {
  u64 stride = u64(block_count()) * thread_count();
  for (u64 i = u64(block_index()) * thread_count() + thread_index(); i < count; i += stride) {
    values[i] = values[i] * 3 + addend;
  }
}

// As `step`, with the next kernel let in before anything is done, and a late store.
SYMGPU_KERNEL void early_step(u32* value, u32 addend) {
  await_previous_kernel();
  admit_next_kernel();
  u32 before = *value;
  for (u64 start = now_ns(); now_ns() - start < 20000;) {
  }
  *value = before * 3 + addend;
}

SYMGPU_KERNEL void positions(u32* out) {
  u32* mine = out + 4 * (block_index() * thread_count() + thread_index());
  mine[0] += threadIdx.x | threadIdx.y << 10 | threadIdx.z << 20;
  mine[1] += blockIdx.x | blockIdx.y << 10 | blockIdx.z << 20;
  mine[2] += blockDim.x | blockDim.y << 10 | blockDim.z << 20;
  mine[3] += gridDim.x | gridDim.y << 10 | gridDim.z << 20;
}

SYMGPU_KERNEL void count_blocks(u64* out) {
  if (thread_index() == 0) fetch_add_relaxed(out, 1);
}

SYMGPU_KERNEL void echo(u8 a, u64 b, u16 c, float d, u8 e, double f, u64* out, u32 g) {
  out[0] = a;
  out[1] = b;
  out[2] = c;
  out[3] = bit_cast<u32>(d);
  out[4] = e;
  out[5] = bit_cast<u64>(f);
  out[6] = g;
}

struct Table {
  u32 entries[1022];
};

SYMGPU_KERNEL void echo_table(u32* out, Table table) {
  for (u32 i = thread_index(); i < 1022; i += thread_count()) out[i] = table.entries[i];
}

// Each block turns its own `count` values round, through dynamic shared memory.
SYMGPU_KERNEL void reverse(u32* values, u32 count) {
  extern __shared__ u32 staged[];
  values += u64(block_index()) * count;
  for (u32 i = thread_index(); i < count; i += thread_count()) staged[i] = values[i];
  __syncthreads();
  for (u32 i = thread_index(); i < count; i += thread_count()) values[i] = staged[count - 1 - i];
}

SYMGPU_KERNEL void __launch_bounds__(64) lanes(u64* out) {
  u64 votes = warp_ballot(true);
  if (thread_index() == 0) *out = votes;
}

// counters[1] counts the blocks that saw all the others arrive.
SYMGPU_KERNEL void meet(u64* counters) {
  if (thread_index() == 0) {
    fetch_add_release(counters, 1);
    if (await_at_least(counters, block_count())) fetch_add_relaxed(counters + 1, 1);
  }
  __syncthreads();
}

SYMGPU_KERNEL void raise_flag(u64* flag) { store_release(flag, 1); }

// As `raise_flag`, through an array that is larger than a thread's default stack.
SYMGPU_KERNEL void raise_flag_with_a_large_stack(u64* flag) {
  volatile u32 stack[1024];
  const u32 at = u32(reinterpret_cast<u64>(flag) / 8 + thread_index()) % 1024;
  stack[at] = 1;
  store_release(flag, stack[at]);
}

SYMGPU_KERNEL void await_flag(const u64* flag, u32* seen) { *seen = await_at_least(flag, 1); }

// Answers each round that the host stores in words[0] by storing it in words[1].
SYMGPU_KERNEL void answer(u64* words, u64 rounds) {
  for (u64 round = 1; round <= rounds && await_at_least(words, round); round++) store_release(words + 1, round);
}

SYMGPU_KERNEL void store_at(u32* address) { *address = 1; }
