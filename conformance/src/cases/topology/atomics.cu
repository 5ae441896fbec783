// An atomic instruction on a peer's memory, with no fallback for links that lack it.
#include "symgpu.cuh"

SYMGPU_KERNEL void add_directly(symgpu::Symmetric<symgpu::u64> word) { symgpu::signal_add(word.peer(0), 1); }
