// Runs a grid of Metal threads on one core. Each thread has a stack of its own, so it can wait for the others.
//
// A SIMD group runs as far as it can before the next one starts. So a missing barrier gives a wrong result every time.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <span>

#include "thread.h"

namespace stand_in {

constexpr uint MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 << 10;

enum class Status { Ready, AtSimdCall, AtBarrier, Finished };

struct Fiber {
  Thread thread;
  Status status;
  double offered;
  bool started;
  jmp_buf resume_point;
  char stack[STACK_BYTES];
};

inline Fiber fibers[MAX_THREADS];
inline Fiber* running;
inline jmp_buf scheduler_point;
inline Exchange exchanged;
inline Entry entry;
inline void* const* entry_buffers;

// swapcontext would make a system call at each switch, so only a fiber's start uses ucontext.
[[gnu::noinline]] inline void suspend(Status status) {
  running->status = status;
  if (!_setjmp(running->resume_point)) _longjmp(scheduler_point, 1);
}

inline const Scheduler SCHEDULER = {
    .current = []() -> const Thread& { return running->thread; },
    .exchange = [](double value) -> const Exchange& {
      running->offered = value;
      suspend(Status::AtSimdCall);
      return exchanged;
    },
    .barrier = [] { suspend(Status::AtBarrier); },
};

// A fiber is reused for one thread after another.
inline void run_threads() {
  while (true) {
    entry(SCHEDULER, entry_buffers);
    suspend(Status::Finished);
  }
}

inline void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.started = true;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack, .ss_size = STACK_BYTES};
  makecontext(&context, run_threads, 0);
  setcontext(&context);
}

[[gnu::noinline]] inline void resume(Fiber& fiber) {
  running = &fiber;
  if (_setjmp(scheduler_point)) return;
  if (fiber.started) _longjmp(fiber.resume_point, 1);
  start(fiber);
}

// Makes every fiber with this status ready, and tells whether there was one.
inline bool release(std::span<Fiber> group, Status status) {
  bool found = false;
  for (Fiber& fiber : group) {
    if (fiber.status != status) continue;
    fiber.status = Status::Ready;
    found = true;
  }
  return found;
}

inline void collect_offers(std::span<Fiber> lanes) {
  float sums[SIMD_WIDTH];
  for (uint lane = 0; lane < SIMD_WIDTH; lane++) {
    exchanged.active[lane] = lane < lanes.size() && lanes[lane].status == Status::AtSimdCall;
    exchanged.values[lane] = exchanged.active[lane] ? lanes[lane].offered : 0;
    sums[lane] = exchanged.values[lane];
  }
  // Neighbours are added pairwise, which is the order that mlx-lm documents for Apple's GPUs.
  for (uint count = SIMD_WIDTH / 2; count > 0; count /= 2) {
    for (uint pair = 0; pair < count; pair++) sums[pair] = sums[2 * pair] + sums[2 * pair + 1];
  }
  exchanged.sum = sums[0];
}

inline void run_to_barrier(std::span<Fiber> lanes) {
  do {
    for (Fiber& lane : lanes) {
      if (lane.status == Status::Ready) resume(lane);
    }
    collect_offers(lanes);
  } while (release(lanes, Status::AtSimdCall));
}

inline uint volume(uint3 size) { return size.x * size.y * size.z; }

inline uint3 position(uint index, uint3 size) {
  return {index % size.x, index / size.x % size.y, index / (size.x * size.y)};
}

inline uint divide_up(uint count, uint size) { return (count + size - 1) / size; }

// `shared` holds the attributes that are the same for every thread of the threadgroup.
inline void run_threadgroup(const Thread& shared, uint3 origin) {
  const std::span<Fiber> group(fibers, volume(shared.threads_per_threadgroup));
  for (uint index = 0; index < group.size(); index++) {
    const uint3 local = position(index, shared.threads_per_threadgroup);
    Thread& thread = group[index].thread;
    thread = shared;
    thread.thread_position_in_grid = {origin.x + local.x, origin.y + local.y, origin.z + local.z};
    thread.thread_position_in_threadgroup = local;
    thread.thread_index_in_threadgroup = index;
    thread.thread_index_in_simdgroup = index % SIMD_WIDTH;
    thread.simdgroup_index_in_threadgroup = index / SIMD_WIDTH;
    group[index].status = Status::Ready;
  }
  do {
    for (size_t first = 0; first < group.size(); first += SIMD_WIDTH) {
      run_to_barrier(group.subspan(first, std::min<size_t>(SIMD_WIDTH, group.size() - first)));
    }
  } while (release(group, Status::AtBarrier));
}

// As in Metal's dispatchThreads, the threadgroups at the edges of the grid are cut to fit it.
inline void dispatch_threads(Entry kernel, void* const* buffers, uint3 grid, uint3 size) {
  entry = kernel;
  entry_buffers = buffers;
  Thread shared{};
  shared.threads_per_grid = grid;
  shared.threads_per_simdgroup = SIMD_WIDTH;
  shared.threadgroups_per_grid = {divide_up(grid.x, size.x), divide_up(grid.y, size.y), divide_up(grid.z, size.z)};
  for (uint index = 0; index < volume(shared.threadgroups_per_grid); index++) {
    const uint3 group = position(index, shared.threadgroups_per_grid);
    const uint3 origin = {group.x * size.x, group.y * size.y, group.z * size.z};
    shared.threadgroup_position_in_grid = group;
    shared.threads_per_threadgroup = {
        std::min(size.x, grid.x - origin.x),
        std::min(size.y, grid.y - origin.y),
        std::min(size.z, grid.z - origin.z),
    };
    shared.simdgroups_per_threadgroup = divide_up(volume(shared.threads_per_threadgroup), SIMD_WIDTH);
    run_threadgroup(shared, origin);
  }
}

}  // namespace stand_in
