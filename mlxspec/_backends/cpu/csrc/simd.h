// One vector width per build, and the few operations that differ between instruction sets.
// Everything else is written once, in the compiler's generic vector types.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512BW__)
#define MLXSPEC_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define MLXSPEC_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "the CPU kernels need AVX2 or 64-bit Arm"
#endif

#define INLINE inline __attribute__((always_inline))
// For a hot loop. Inlined into a large caller, GCC takes it for cold code and clears its registers with memset.
#define APART __attribute__((noinline, hot))
#define UNROLL _Pragma("GCC unroll 16")

namespace mlxspec {

// TILE is how many activation rows share one read of the weights: as many as fit in registers.
#if defined(MLXSPEC_AVX512) && defined(__AVX512VNNI__)
constexpr const char* ISA = "AVX-512 VNNI";
constexpr int LANES = 16, TILE = 8;
#elif defined(MLXSPEC_AVX512)
constexpr const char* ISA = "AVX-512";
constexpr int LANES = 16, TILE = 8;
#elif defined(MLXSPEC_AVX2)
constexpr const char* ISA = "AVX2";
constexpr int LANES = 8, TILE = 4;
#else
constexpr const char* ISA = "NEON";
constexpr int LANES = 4, TILE = 8;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

template <class V>
INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `count` floats of a vector, the rest being zero.
INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= LANES) return load<Floats>(from);
  Floats value{};
  std::memcpy(&value, from, 4 * count);
  return value;
}

INLINE void store_some(float* to, Floats value, int64_t count) {
  if (count >= LANES) return store(to, value);
  if (count > 0) std::memcpy(to, &value, 4 * count);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Builds turn contraction off and fuse only here, so every tile shape rounds alike.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(MLXSPEC_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(MLXSPEC_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#else
  return vfmaq_f32(c, a, b);
#endif
}

// Each lane, which must fit, as one byte.
INLINE void store_bytes(int8_t* to, Ints x) {
#if defined(MLXSPEC_AVX512)
  store(to, _mm512_cvtepi32_epi8((__m512i)x));
#elif defined(MLXSPEC_AVX2)
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
#endif
}

// Caches hold floats or IEEE halves.
typedef uint16_t Half;

INLINE Floats widened(const float* from) { return load<Floats>(from); }
INLINE void store_narrowed(float* to, Floats x) { store(to, x); }

#if defined(MLXSPEC_AVX512)
INLINE Floats widened(const Half* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_narrowed(Half* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(MLXSPEC_AVX2)
INLINE Floats widened(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_narrowed(Half* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
INLINE Floats widened(const Half* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void store_narrowed(Half* to, Floats x) { store(to, vcvt_f16_f32(x)); }
#endif

// Per lane, a running dot product of four unsigned weight bytes with four signed activation bytes.
// Without WHOLE_BYTES the weights must be below 16, and `carry` is due every eight calls of `add`;
// or below 128, and it is due after each.
struct ByteDot {
  Ints total{};
#if defined(MLXSPEC_AVX512) && defined(__AVX512VNNI__)
  static constexpr bool WHOLE_BYTES = true;
  // As an intrinsic, GCC copies the accumulator around every use.
  INLINE void add(Words w, Ints x) { asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(w), "v"(x)); }
  INLINE void carry() {}
#elif defined(MLXSPEC_AVX512)
  static constexpr bool WHOLE_BYTES = false;
  __m512i shorts{};
  INLINE void add(Words w, Ints x) {
    shorts = _mm512_add_epi16(shorts, _mm512_maddubs_epi16((__m512i)w, (__m512i)x));
    asm("" : "+v"(shorts));  // keeps the sum in order, and so in registers
  }
  INLINE void carry() {
    total += (Ints)_mm512_madd_epi16(shorts, _mm512_set1_epi16(1));
    shorts = __m512i{};
    asm("" : "+v"(total));
  }
#elif defined(MLXSPEC_AVX2)
  static constexpr bool WHOLE_BYTES = false;
  __m256i shorts{};
  INLINE void add(Words w, Ints x) {
    shorts = _mm256_add_epi16(shorts, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
    asm("" : "+x"(shorts));  // keeps the sum in order, and so in registers
  }
  INLINE void carry() {
    total += (Ints)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
    shorts = __m256i{};
    asm("" : "+x"(total));
  }
#else
  static constexpr bool WHOLE_BYTES = false;
  INLINE void add(Words w, Ints x) {
    int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#if defined(__ARM_FEATURE_DOTPROD)
    total = vdotq_s32(total, a, b);
#else
    total = vpadalq_s16(total, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
  }
  INLINE void carry() {}
#endif
};

// Adds neighbouring lanes: a's sums fill the low half of the result, b's the high half.
INLINE Floats add_pairs(Floats a, Floats b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shuffle(a, b, Ints{2 * I...}) + __builtin_shuffle(a, b, Ints{2 * I + 1 ...});
  }(std::make_integer_sequence<int, LANES>{});
}

// Lane i of the result is the sum of parts[i]'s lanes, added in the same order for every i.
INLINE Floats sum_each(Floats (&parts)[LANES]) {
  UNROLL for (int n = LANES / 2; n > 0; n /= 2)
    UNROLL for (int i = 0; i < n; i++) parts[i] = add_pairs(parts[2 * i], parts[2 * i + 1]);
  return parts[0];
}

// Combines all lanes with `op`.
template <class V, class Op>
INLINE auto reduce(V x, Op op) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x = op(x, __builtin_shuffle(x, Ints{I...} ^ step));
    return x[0];
  }(std::make_integer_sequence<int, LANES>{});
}

template <class V>
INLINE auto sum(V x) {
  return reduce(x, [](V a, V b) { return a + b; });
}

// Adding this rounds a float below 2^22 to an integer, which is left in the low bits.
constexpr float ROUNDER = 12582912.0f;

// e^x within 2 ulp; exactly zero below -80, which keeps later products out of the slow denormal range.
INLINE Floats exp(Floats x) {
  Floats clamped = larger(x > 88.0f ? splat(88.0f) : x, splat(-80.0f));
  Floats shifted = fma(clamped, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Floats series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(term));
  return x < -80.0f ? Floats{} : (Floats)((Words)series + ((Words)shifted << 23));
}

// ln x, for a positive normal x, within a few ulp even near 1.
INLINE Floats log(Floats x) {
  Ints power = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
  Floats m = (Floats)((Ints)x - (power << 23)), s = (m - 1) / (m + 1), series = splat(2.0f / 9);
  UNROLL for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, s * s, splat(term));
  return fma(to_floats(power), splat(0.69314718f), s * series);
}

enum class Real { float32, float16, bfloat16 };

// The 16-bit float in the upper half of each word. Weights are finite, so infinities are not handled.
INLINE Floats upper_half(Words w, Real type) {
  if (type == Real::bfloat16) return (Floats)(w & 0xffff0000);
  Words size = w >> 16 & 0x7fff;
  Floats value = size < 0x400 ? to_floats((Ints)size) * 0x1p-24f : (Floats)((size << 13) + (112 << 23));
  return (Floats)((Words)value | (w & 0x80000000));
}

INLINE Floats lower_half(Words w, Real type) { return upper_half(w << 16, type); }

// Calls f with std::integral_constant<int, n>, for 1 <= n <= MAX.
template <int MAX, class F>
INLINE void with_constant(int n, F f) {
  if constexpr (MAX > 1)
    if (n < MAX) return with_constant<MAX - 1>(n, f);
  f(std::integral_constant<int, MAX>{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace mlxspec
