// The small operations between matmuls. Each row is computed alone.
#pragma once

#include <vector>

#include "pool.h"
#include "simd.h"

namespace mlxspec {

// A [batch, heads, rows, width] array whose rows are contiguous.
template <class T>
struct HeadsOf {
  const T* data;
  int64_t shape[4], strides[3];

  const T* row(int64_t b, int64_t h, int64_t t) const {
    return data + b * strides[0] + h * strides[1] + t * strides[2];
  }
};

using Heads = HeadsOf<float>;

constexpr int64_t FLOATS_PER_TASK = 16384;

// `weight` may be null.
inline void rms_norm(const float* x, const float* weight, int64_t rows, int64_t width, float eps, float* y) {
  parallel(rows, ceil_div(FLOATS_PER_TASK, width), [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * width; at < end * width; at += width) {
      Floats squares{};
      for (int64_t i = 0; i < width; i += LANES) {
        Floats v = load_some(x + at + i, width - i);
        squares = fma(v, v, squares);
      }
      float scale = 1 / std::sqrt(sum(squares) / width + eps);
      for (int64_t i = 0; i < width; i += LANES) {
        Floats v = load_some(x + at + i, width - i) * scale;
        store_some(y + at + i, weight ? v * load_some(weight + i, width - i) : v, width - i);
      }
    }
  });
}

inline void swiglu(const float* gate, const float* x, int64_t size, float* y) {
  parallel(ceil_div(size, LANES), FLOATS_PER_TASK / LANES, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * LANES; i < end * LANES; i += LANES) {
      Floats g = load_some(gate + i, size - i);
      store_some(y + i, g / (1.0f + exp(-g)) * load_some(x + i, size - i), size - i);
    }
  });
}

// Gumbel noise. Each value is a hash of the key's two words and its index.
inline void gumbel(const uint32_t* key, int64_t size, float* y) {
  auto mix = [](Words h) {  // MurmurHash3's finalizer
    h = (h ^ h >> 16) * 0x85ebca6b;
    h = (h ^ h >> 13) * 0xc2b2ae35;
    return h ^ h >> 16;
  };
  Words lanes;
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  parallel(ceil_div(size, LANES), FLOATS_PER_TASK / LANES, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * LANES; i < end * LANES; i += LANES) {
      Words bits = mix(mix(mix(lanes + uint32_t(i)) ^ key[0]) + key[1]);
      Floats uniform = (to_floats((Ints)(bits >> 9)) + 0.5f) * 0x1p-23f;
      store_some(y + i, -log(-log(uniform)), size - i);
    }
  });
}

// The first place of a row's greatest number, or 0 if it holds only NaN.
inline int32_t argmax(const float* x, int64_t width) {
  Floats peaks = splat(-INFINITY);
  Ints places{};
  int32_t whole = width / LANES * LANES, best = 0;
  for (int32_t i = 0; i < whole; i += LANES) {
    Floats v = load<Floats>(x + i);
    places = v > peaks ? i + Ints{} : places;
    peaks = larger(v, peaks);
  }
  float peak = -INFINITY;
  auto offer = [&](float value, int32_t at) {
    if (value > peak || (value == peak && at < best)) peak = value, best = at;
  };
  for (int lane = 0; lane < LANES; lane++) offer(peaks[lane], places[lane] + lane);
  for (int32_t i = whole; i < width; i++) offer(x[i], i);
  return best;
}

// The columns of a row's `count` greatest numbers, the greatest first. The lower column wins a tie, and NaN is least.
inline void top_k(const float* x, int32_t width, int32_t count, int32_t* columns) {
  std::vector<std::pair<float, int32_t>> best;  // negated, so that the pairs sort in the wanted order
  for (int32_t i = 0; i < count; i++) best.emplace_back(std::isnan(x[i]) ? INFINITY : -x[i], i);
  std::make_heap(best.begin(), best.end());
  for (int32_t start = count; start < width; start += 4 * LANES) {
    const int32_t end = std::min(start + 4 * LANES, width);
    Floats peaks = splat(-INFINITY);
    for (int32_t i = start; i < end; i += LANES) peaks = larger(load_some(x + i, end - i), peaks);
    if (-reduce(peaks, larger) >= best[0].first) continue;
    for (int32_t i = start; i < end; i++) {
      if (!(-x[i] < best[0].first)) continue;
      std::pop_heap(best.begin(), best.end());
      best.back() = {-x[i], i};
      std::push_heap(best.begin(), best.end());
    }
  }
  std::sort_heap(best.begin(), best.end());
  for (const auto& pair : best) *columns++ = pair.second;
}

inline float logsumexp(const float* x, int64_t width) {
  const float peak = x[argmax(x, width)];
  if (std::isinf(peak)) return peak;
  Floats totals{};
  const int64_t whole = width / LANES * LANES;
  for (int64_t i = 0; i < whole; i += LANES) {
    Floats v = load<Floats>(x + i);
    totals += v == v ? exp(v - peak) : v;  // `exp` would lose a NaN
  }
  float total = sum(totals);
  for (int64_t i = whole; i < width; i++) total += std::exp(x[i] - peak);
  return peak + std::log(total);
}

struct Rotation {
  int64_t pairs;
  bool adjacent;  // whether a pair is (2i, 2i + 1), not (i, i + pairs)
  float scale;

  // Pair i turns by position * scale / periods[i]. `table` gets the cosines, and then the sines.
  void angles(int64_t position, const float* periods, float* table) const {
    for (int64_t i = 0; i < pairs; i++) sincosf(position * scale * (1 / periods[i]), table + pairs + i, table + i);
  }

  void rotate(const float* __restrict from, int64_t width, const float* __restrict table, float* __restrict to) const {
    auto turn = [&](int64_t i, int64_t first, int64_t second) {
      to[first] = from[first] * table[i] - from[second] * table[pairs + i];
      to[second] = from[first] * table[pairs + i] + from[second] * table[i];
    };
    if (adjacent)
      for (int64_t i = 0; i < pairs; i++) turn(i, 2 * i, 2 * i + 1);
    else
      for (int64_t i = 0; i < pairs; i++) turn(i, i, i + pairs);
    std::copy(from + 2 * pairs, from + width, to + 2 * pairs);
  }
};

// Row t of batch b is at position offsets[b] + t. y is contiguous, in x's shape.
inline void rope(const Heads& x, const int32_t* offsets, const float* periods, Rotation turn, float* y) {
  const int64_t heads = x.shape[1], rows = x.shape[2], width = x.shape[3];
  parallel(x.shape[0] * rows, ceil_div(FLOATS_PER_TASK, heads * width), [&](int64_t begin, int64_t end) {
    std::vector<float> table(2 * turn.pairs);
    for (int64_t item = begin; item < end; item++) {
      int64_t b = item / rows, t = item % rows;
      turn.angles(offsets[b] + t, periods, table.data());
      for (int64_t h = 0; h < heads; h++)
        turn.rotate(x.row(b, h, t), width, table.data(), y + ((b * heads + h) * rows + t) * width);
    }
  });
}

}  // namespace mlxspec
