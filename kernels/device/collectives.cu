// The kernels behind every collective. A communicator loads them all before its first call, so they are few.
#include "collective/bulk.cuh"
#include "collective/quick.cuh"
#include "collective/transfer.cuh"

using namespace symgpu;

// The bounds limit the registers, so that the waiting blocks of all ranks leave room on a card.
#define PACKET_KERNEL SYMGPU_KERNEL void __launch_bounds__(MAILBOX_SLOTS + WARP_SIZE, 3)
#define BULK_KERNEL SYMGPU_KERNEL void __launch_bounds__(BULK_THREADS, 2)

PACKET_KERNEL quick_copy(const Quick job) { quick_collective<QuickCopy, QUICK_RANKS>(job); }
PACKET_KERNEL quick_sum_f32(const Quick job) { quick_collective<QuickSum<float>, 1>(job); }
PACKET_KERNEL quick_sum_f16(const Quick job) { quick_collective<QuickSum<F16>, 1>(job); }
PACKET_KERNEL quick_sum_bf16(const Quick job) { quick_collective<QuickSum<BF16>, 1>(job); }
PACKET_KERNEL quick_scatter_f32(const Quick job) { quick_collective<QuickSum<float>, QUICK_RANKS>(job); }
PACKET_KERNEL quick_scatter_f16(const Quick job) { quick_collective<QuickSum<F16>, QUICK_RANKS>(job); }
PACKET_KERNEL quick_scatter_bf16(const Quick job) { quick_collective<QuickSum<BF16>, QUICK_RANKS>(job); }

PACKET_KERNEL small_copy(const Small job) { small_collective<Deliver>(job); }
PACKET_KERNEL small_reduce(const Small job) { small_collective<Fold>(job); }

BULK_KERNEL bulk_copy(const Bulk job) { bulk_collective<CopyTiles>(job); }
BULK_KERNEL bulk_sum_f32(const Bulk job) { bulk_collective<ReduceTiles<FloatSum<float, 4>>>(job); }
BULK_KERNEL bulk_sum_f16(const Bulk job) { bulk_collective<ReduceTiles<FloatSum<F16, 4>>>(job); }
BULK_KERNEL bulk_sum_bf16(const Bulk job) { bulk_collective<ReduceTiles<FloatSum<BF16, 4>>>(job); }
BULK_KERNEL bulk_reduce(const Bulk job) { bulk_collective<ReduceTiles<AnyReduction<4>>>(job); }

SYMGPU_KERNEL void meet(const Call call) {
  await_previous_kernel();
  Meeting(call).enter();
}

SYMGPU_KERNEL void __launch_bounds__(BULK_THREADS, 3) transfer(const Transfers job) {
  // It reads only what no kernel writes, so it need not wait.
  Endpoint endpoint(job);
  await_previous_kernel();
  endpoint.run();
}
