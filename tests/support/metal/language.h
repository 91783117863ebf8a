// The part of the Metal Shading Language that custom kernels use here. A kernel that needs more fails to compile.
// No standard header is included, so that a kernel compiles in a fraction of a second.
#pragma once

#include "thread.h"

typedef __UINT8_TYPE__ uint8_t, uchar;
typedef __UINT16_TYPE__ uint16_t, ushort;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t, ulong;
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __SIZE_TYPE__ size_t;
#ifdef __aarch64__
typedef __fp16 half, float16_t;
#else
typedef _Float16 half, float16_t;
#endif

template <class To, class From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

// As in Metal, a float becomes a bfloat only by a cast. It is rounded to the nearest value, and a tie to the even one.
struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float value) {
    const uint32_t wide = as_type<uint32_t>(value);
    const uint32_t odd = (wide >> 16) & 1;
    bits = __builtin_isnan(value) ? 0x7fc0 : (wide + 0x7fff + odd) >> 16;
  }
  operator float() const { return as_type<float>(uint32_t(bits) << 16); }
};

namespace stand_in {
static const Scheduler* scheduler;
}

namespace metal {

inline float abs(float x) { return __builtin_fabsf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float exp(float x) { return __builtin_expf(x); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float log(float x) { return __builtin_logf(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

namespace fast = ::metal;
namespace precise = ::metal;

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags) { stand_in::scheduler->barrier(); }
inline void simdgroup_barrier(mem_flags) { stand_in::scheduler->exchange(0); }
inline float simd_sum(float value) { return stand_in::scheduler->exchange(value).sum; }

template <class T>
T simd_shuffle(T value, uint lane) {
  return T(stand_in::scheduler->exchange(value).values[lane % stand_in::SIMD_WIDTH]);
}

template <class T>
T simd_shuffle_xor(T value, uint mask) {
  return simd_shuffle(value, stand_in::scheduler->current().thread_index_in_simdgroup ^ mask);
}

template <class T>
T simd_extreme(T value, T (*choose)(T, T)) {
  const stand_in::Exchange& lanes = stand_in::scheduler->exchange(value);
  for (uint lane = 0; lane < stand_in::SIMD_WIDTH; lane++) {
    if (lanes.active[lane]) value = choose(value, T(lanes.values[lane]));
  }
  return value;
}

template <class T>
T simd_max(T value) {
  return simd_extreme(value, max<T>);
}

template <class T>
T simd_min(T value) {
  return simd_extreme(value, min<T>);
}

}  // namespace metal

using namespace metal;

#define INFINITY __builtin_inff()
#define METAL_FUNC inline

// There is one address space. Threadgroups run one after another, so a static array can be their shared memory.
#define device
#define constant
#define thread
#define threadgroup static

// Metal has no doubles.
#pragma GCC poison double
