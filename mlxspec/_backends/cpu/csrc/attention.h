// Softmax attention. Up to four queries of one key/value head share each read of a key or a value.
//
// Sums over keys run in key order, and a hidden key adds exactly zero. A query's result therefore
// depends only on the keys that it sees, not on the other queries or on where a cache's window starts.
#pragma once

#include <vector>

#include "rowwise.h"

namespace mlxspec {

// What one row of a tree or of a sliding window may not see, beyond what causality hides.
struct Sight {
  int64_t first;      // keys before this one are hidden
  int64_t tail_from;  // from this key on, `tail` is added to the scores
  const float* tail;  // may be null
};

template <class T>
struct Attention {
  Heads q;
  HeadsOf<T> k, v;  // widths are multiples of LANES
  float scale;
  bool causal;
  Heads bias;          // added to the scores; data may be null
  const float* sinks;  // per query head, the score of a key with no value; may be null
  float* out;          // [batch, rows, heads, value width]
  const Sight* sights = nullptr;  // one for each row, in place of `bias`
};

struct Query {
  const float* q;
  Sight sight;
  int64_t visible;  // keys from here on are hidden
  float sink;
  float* out;
};

constexpr int QUERIES = 4;
constexpr float HIDDEN = -INFINITY;
constexpr int AHEAD = 32;  // keys

template <class T>
INLINE void prefetch_row(const T* row, int64_t width) {
  for (int64_t i = 0; i < width; i += 64 / sizeof(T)) __builtin_prefetch(row + i, 0, 2);
}

// scores[key * N + query]
template <int N, class T>
APART void score_keys(const Attention<T>& a, const Query* queries, const T* k, int64_t keys, float* scores) {
  constexpr int KEYS = LANES / N;
  const int64_t width = a.k.shape[3], stride = a.k.strides[2];
  for (int64_t first = 0; first < keys; first += KEYS) {
    Floats parts[LANES] = {};
    const T* rows[KEYS];
    UNROLL for (int j = 0; j < KEYS; j++) {
      rows[j] = k + std::min(first + j, keys - 1) * stride;
      prefetch_row(rows[j] + AHEAD * stride, width);
    }
    for (int64_t d = 0; d < width; d += LANES)
      UNROLL for (int j = 0; j < KEYS; j++) {
        Floats key = widened(rows[j] + d);
        UNROLL for (int n = 0; n < N; n++)
          parts[j * N + n] = fma(key, load<Floats>(queries[n].q + d), parts[j * N + n]);
      }
    store(scores + first * N, sum_each(parts) * a.scale);
  }
  for (int n = 0; n < N; n++) {
    const auto& [first, tail_from, tail] = queries[n].sight;
    for (int64_t j = 0; j < first; j++) scores[j * N + n] = HIDDEN;
    for (int64_t j = tail_from; tail && j < keys; j++) scores[j * N + n] += tail[j - tail_from];
    for (int64_t j = queries[n].visible; j < ceil_div(keys, KEYS) * KEYS; j++) scores[j * N + n] = HIDDEN;
  }
}

// Scores to unnormalised weights, in place. `totals` gets the sinks' weights.
template <int N>
APART void exponentiate(const Query* queries, int64_t keys, float* scores, float (&totals)[N]) {
  Floats peaks = splat(-3e38f), sinks{};
  for (int64_t i = 0; i < keys * N; i += LANES) peaks = larger(peaks, load<Floats>(scores + i));
  for (int n = 0; n < N; n++) {
    float peak = queries[n].sink;
    for (int lane = n; lane < LANES; lane += N) peak = std::max(peak, peaks[lane]);
    for (int lane = n; lane < LANES; lane += N) peaks[lane] = peak, sinks[lane] = queries[n].sink;
  }
  for (int64_t i = 0; i < keys * N; i += LANES) store(scores + i, exp(load<Floats>(scores + i) - peaks));
  sinks = exp(sinks - peaks);
  for (int n = 0; n < N; n++) totals[n] = sinks[n];
}

// Output columns [d, d + C * LANES) of each query.
template <int N, int C, class T>
APART void mix_values(const Query* queries, const T* v, int64_t stride, int64_t width, int64_t keys,
                      const float* weights, const float (&sinks)[N], int64_t d) {
  static_assert(N <= 4);
  typedef float Four __attribute__((vector_size(16)));
  Floats sums[N][C] = {};
  Four totals{};
  for (int64_t j = 0; j < keys; j++) {
    totals += load<Four>(weights + j * N);
    if (d == 0) prefetch_row(v + (j + AHEAD) * stride, width);  // whole rows, for the passes over other columns
    UNROLL for (int c = 0; c < C; c++) {
      Floats value = widened(v + j * stride + d + c * LANES);
      UNROLL for (int n = 0; n < N; n++) sums[n][c] = fma(splat(weights[j * N + n]), value, sums[n][c]);
    }
  }
  UNROLL for (int n = 0; n < N; n++) {
    float total = totals[n] + sinks[n];  // zero only for a padding row, which sees no key
    UNROLL for (int c = 0; c < C; c++) store(queries[n].out + d + c * LANES, sums[n][c] / (total == 0 ? 1 : total));
  }
}

template <int N, class T>
void attend(const Attention<T>& a, const Query* queries, const T* k, const T* v) {
  constexpr int COLUMNS = LANES == 8 ? 8 / N : 4;  // AVX2 has only 16 registers
  const int64_t keys = queries[N - 1].visible, width = a.v.shape[3];
  static thread_local std::vector<float> scratch;
  if (int64_t(scratch.size()) < keys * N + LANES) scratch.resize(2 * keys * N + LANES);
  float sinks[N];
  score_keys<N>(a, queries, k, keys, scratch.data());
  exponentiate<N>(queries, keys, scratch.data(), sinks);
  for (int64_t d = 0; d < width; d += COLUMNS * LANES)
    with_constant<COLUMNS>((width - d) / LANES, [&](auto columns) {
      mix_values<N, columns()>(queries, v, a.v.strides[2], width, keys, scratch.data(), sinks, d);
    });
}

template <class T>
void attention(const Attention<T>& a) {
  const int64_t heads = a.q.shape[1], rows = a.q.shape[2], kv_heads = a.k.shape[1], keys = a.k.shape[2];
  const int64_t repeats = heads / kv_heads, tiles = ceil_div(rows * repeats, QUERIES);
  const int64_t grain = ceil_div(FLOATS_PER_TASK / 4, keys * a.k.shape[3]);
  parallel(a.q.shape[0] * kv_heads * tiles, grain, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; item++) {
      int64_t b = item / tiles / kv_heads, kv = item / tiles % kv_heads, first = item % tiles * QUERIES;
      int64_t count = std::min<int64_t>(QUERIES, rows * repeats - first);
      Query queries[QUERIES];
      int64_t skipped = keys;                  // no query of the tile sees the keys before this one
      for (int64_t n = 0; n < QUERIES; n++) {  // a short tile repeats its last query
        int64_t index = first + std::min(n, count - 1), t = index / repeats, h = kv * repeats + index % repeats;
        Sight sight = a.sights ? a.sights[t] : Sight{0, 0, a.bias.data ? a.bias.row(b, h, t) : nullptr};
        queries[n] = {a.q.row(b, h, t), sight, a.causal ? keys - rows + t + 1 : keys, a.sinks ? a.sinks[h] : HIDDEN,
                      a.out + ((b * rows + t) * heads + h) * a.v.shape[3]};
        skipped = std::min(skipped, sight.first);
      }
      for (auto& query : queries)
        query.sight.first -= skipped, query.sight.tail_from -= skipped, query.visible -= skipped;
      auto kernel = count == 1 ? attend<1, T> : count == 2 ? attend<2, T> : attend<4, T>;
      kernel(a, queries, a.k.row(b, kv, skipped), a.v.row(b, kv, skipped));
    }
  });
}

}  // namespace mlxspec
