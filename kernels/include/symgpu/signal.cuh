// 64-bit signals: whoever waits for one sees what its sender wrote before.
#pragma once

#include "symgpu/team.cuh"

namespace symgpu {

// The orderings take the word minus the operand as signed, so a counter may wrap.
enum class Compare : u32 { Equal, NotEqual, Greater, AtLeast, Less, AtMost };

SYMGPU_FN bool holds(u64 word, Compare compare, u64 operand) {
  i64 difference = i64(word - operand);
  u32 sign = difference < 0 ? 1 : difference == 0 ? 2 : 4;
  // An octal digit for each comparison, last first: the signs that satisfy it.
  return (0316452u >> 3 * u32(compare) & sign) != 0;
}

// A signal covers the calling thread's earlier writes, and those of threads that it has synchronised with,
// by `__syncthreads` for one. `word` is usually `signals.peer(rank)`.
SYMGPU_FN void signal_set(u64* word, u64 value) { store_release(word, value); }

// This is one atomic instruction, which PCIe lacks. `signal` with `SignalOp::Add` works on every machine.
SYMGPU_FN void signal_add(u64* word, u64 value) { fetch_add_release(word, value); }

// Waits until `*word` compares as asked with `operand`. False means that the team has failed, and that the
// kernel should return. A timeout names `peer`.
SYMGPU_FN bool wait(const Team& team, const u64* word, Compare compare, u64 operand, u32 peer = NO_PEER) {
  for (Deadline deadline; !holds(load_acquire(word), compare, operand);) {
    if (deadline.expired(team, peer)) return false;
  }
  return true;
}

}  // namespace symgpu
