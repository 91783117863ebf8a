// What a kernel and the scheduler of its threads know of each other.
#pragma once

typedef unsigned int uint;
struct uint3 {
  uint x, y, z;
};

namespace stand_in {

constexpr uint SIMD_WIDTH = 32;

// The values that the lanes of a SIMD group brought to one SIMD call. A double holds any 32-bit value exactly.
struct Exchange {
  double values[SIMD_WIDTH];
  bool active[SIMD_WIDTH];
  float sum;
};

// The fields have the names of Metal's kernel attributes.
struct Thread {
  uint3 thread_position_in_grid;
  uint3 thread_position_in_threadgroup;
  uint3 threadgroup_position_in_grid;
  uint3 threads_per_grid;
  uint3 threads_per_threadgroup;
  uint3 threadgroups_per_grid;
  uint thread_index_in_threadgroup;
  uint thread_index_in_simdgroup;
  uint simdgroup_index_in_threadgroup;
  uint simdgroups_per_threadgroup;
  uint threads_per_simdgroup;
};

// Both calls suspend the calling thread until the others have caught up.
struct Scheduler {
  const Thread& (*current)();
  const Exchange& (*exchange)(double value);
  void (*barrier)();
};

using Entry = void (*)(const Scheduler& scheduler, void* const* buffers);

}  // namespace stand_in
