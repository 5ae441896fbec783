// The barrier across ranks, as a kernel of its own.
#include "symgpu.cuh"

SYMGPU_KERNEL void barrier(symgpu::Team team, symgpu::u32 slot) { symgpu::barrier(team, slot); }
