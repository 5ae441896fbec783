#include "symgpu.cuh"
using namespace symgpu;

SYMGPU_KERNEL void send(DmaQueues dma, Symmetric<float> inbox, const float* rows, u64 count, u32 peer) {
  if (dma.put(inbox, rows, count, peer, dma.channel())) dma.flush_all();
}
