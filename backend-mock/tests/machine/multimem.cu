// One kernel for each multimem instruction.

extern "C" __global__ void load_sum(const float* group, float* sum) {
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add.f32 %0, [%1];" : "=f"(*sum) : "l"(group) : "memory");
}

extern "C" __global__ void store_all(float* group, float value) {
  asm volatile("multimem.st.relaxed.sys.global.f32 [%0], %1;" ::"l"(group), "f"(value) : "memory");
}

extern "C" __global__ void add_to_all(float* group, float value) {
  asm volatile("multimem.red.relaxed.sys.global.add.f32 [%0], %1;" ::"l"(group), "f"(value) : "memory");
}
