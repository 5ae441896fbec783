// The ROCm backend's own kernels, with HIP's built-ins spelled for PTX.
#include "symgpu/memory.cuh"

#define __hip_atomic_store(at, value, order, scope) symgpu::store_release(at, value)
#define __hip_atomic_load(at, order, scope) symgpu::load_acquire(at)
#define __builtin_amdgcn_s_sleep(ticks)

#include "../../../backend-rocm/src/own_kernels.hip"
