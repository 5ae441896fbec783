// Sets of lanes, for calls in which one lane of a warp acts for others.
#pragma once

#include "symgpu/platform.cuh"

namespace symgpu {
namespace detail {

// The lanes that execute this call together.
SYMGPU_FN LaneMask active_lanes() {
#if SYMGPU_HIP
  return warp_ballot(true);
#else
  LaneMask lanes;
  asm volatile("activemask.b32 %0;" : "=r"(lanes));
  return lanes;
#endif
}

SYMGPU_FN u32 first_lane(LaneMask lanes) {
#if SYMGPU_HIP
  return __builtin_ctzll(lanes);
#else
  u32 lane;
  asm("{ .reg .b32 reversed; brev.b32 reversed, %1; clz.b32 %0, reversed; }" : "=r"(lane) : "r"(lanes));
  return lane;
#endif
}

SYMGPU_FN u32 lane_count(LaneMask lanes) {
#if SYMGPU_HIP
  return __builtin_popcountll(lanes);
#else
  u32 count;
  asm("popc.b32 %0, %1;" : "=r"(count) : "r"(lanes));
  return count;
#endif
}

// Those of `lanes` that pass the same key as `leader`.
SYMGPU_FN LaneMask lanes_like(u32 leader, u64 key, LaneMask lanes) {
  return warp_ballot(shuffle(key, leader, lanes) == key, lanes);
}

}  // namespace detail
}  // namespace symgpu
