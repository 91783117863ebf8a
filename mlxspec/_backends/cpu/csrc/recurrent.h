// The parts of a linear-attention layer: the short convolution, the gates and the gated delta rule.
// A row is computed in the same way whatever pass it is in.
#pragma once

#include <optional>
#include <span>

#include "rowwise.h"

namespace mlxspec {

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
inline Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

// ln(1 + e^x). The quotient undoes the rounding of the sum, which would swamp a small result.
INLINE Floats softplus(Floats x) {
  Floats small = exp(-larger(x, -x)), sum = 1.0f + small;
  return larger(x, Floats{}) + (sum == 1.0f ? small : log(sum) * small / (sum - 1.0f));
}

// y = f(x). `y` may be `x`.
inline void map_floats(const float* x, int64_t size, float* y, Floats (*f)(Floats)) {
  parallel(ceil_div(size, LANES), FLOATS_PER_TASK / LANES, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * LANES; i < end * LANES; i += LANES)
      store_some(y + i, f(load_some(x + i, size - i)), size - i);
  });
}

// Gives each row the length `length`, as the delta rule's queries and keys need. The width is a multiple of LANES.
inline void l2_normalize(const float* x, int64_t rows, int64_t width, float length, float* y) {
  for (int64_t at = 0; at < rows * width; at += width) {
    Floats squares{};
    for (int64_t i = at; i < at + width; i += LANES) squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
    const float scale = length / std::sqrt(sum(squares) + 1e-6f);
    for (int64_t i = at; i < at + width; i += LANES) store(y + i, load<Floats>(x + i) * scale);
  }
}

// Each channel is convolved alone. `windows` has `taps` input rows for each row of y. The weight is [taps, channels].
inline void convolve(std::span<const float* const> windows, const float* weight, int64_t channels, int64_t taps,
                     float* y) {
  parallel(windows.size() / taps, ceil_div(FLOATS_PER_TASK, channels), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++)
      for (int64_t c = 0; c < channels; c += LANES) {
        const int64_t left = channels - c;
        Floats total{};
        for (int64_t tap = 0; tap < taps; tap++)
          total =
              fma(load_some(windows[row * taps + tap] + c, left), load_some(weight + tap * channels + c, left), total);
        store_some(y + row * channels + c, total, left);
      }
  });
}

// What makes a row's two gates: the decay of the state, and the strength of the write.
struct DeltaGates {
  const float *a, *b;                // [batch, rows, heads, width] and [batch, rows, heads]
  const float *a_log, *dt_bias;      // [heads] and [heads, width]
  bool per_channel;                  // The width is that of a key, not 1.
  std::optional<float> lower_bound;  // of the decay's logarithm
  float max_strength;

  // `item` counts the heads of all rows.
  void decay(int64_t item, int64_t head, int64_t width, float* to) const {
    const float rate = std::exp(a_log[head]);
    auto of = [&](Floats x) {
      Floats kept = exp(lower_bound ? *lower_bound * sigmoid(rate * x) : -rate * softplus(x));
      return kept < 1e-20f ? Floats{} : kept;  // Its products would be denormal, and so very slow.
    };
    if (!per_channel) return void(std::fill_n(to, width, of(splat(a[item] + dt_bias[head]))[0]));
    for (int64_t i = 0; i < width; i += LANES)
      store(to + i, of(load<Floats>(a + item * width + i) + load<Floats>(dt_bias + head * width + i)));
  }

  float strength(int64_t item) const { return max_strength * sigmoid(splat(b[item]))[0]; }
};

// One token's update of LANES rows of a head's state, each of which belongs to one channel of the value:
//   S = S decay;  S += strength (v - S k) k^T;  y = S q.
// It returns y. `to` may be `from`.
APART inline Floats delta_step(const float* from, const float* q, const float* k, Floats v, const float* decay,
                               float strength, int64_t width, float* to) {
  Floats parts[LANES] = {};
  for (int64_t j = 0; j < width; j += LANES) {
    Floats key = load<Floats>(k + j) * load<Floats>(decay + j);
    UNROLL for (int i = 0; i < LANES; i++) {
      __builtin_prefetch(from + (width + j + i) * LANES);  // the next LANES rows, in order
      parts[i] = fma(load<Floats>(from + i * width + j), key, parts[i]);
    }
  }
  float delta[LANES];
  store(delta, (v - sum_each(parts)) * strength);
  Floats read[LANES] = {};
  for (int64_t j = 0; j < width; j += LANES) {
    Floats key = load<Floats>(k + j), query = load<Floats>(q + j), kept = load<Floats>(decay + j);
    UNROLL for (int i = 0; i < LANES; i++) {
      __builtin_prefetch(to + (width + j + i) * LANES, 1);
      Floats state = fma(key, splat(delta[i]), load<Floats>(from + i * width + j) * kept);
      store(to + i * width + j, state);
      read[i] = fma(state, query, read[i]);
    }
  }
  return sum_each(read);
}

// Where each row's state is kept while a tree is walked. A last child takes over its parent's place.
inline std::vector<int> state_places(std::span<const int> parents) {
  std::vector<int> last_child(parents.size()), places;
  for (size_t row = 0; row < parents.size(); row++)
    if (parents[row] >= 0) last_child[parents[row]] = row;
  for (int used = 0; int parent : parents)
    places.push_back(parent >= 0 && last_child[parent] == int(places.size()) ? places[parent] : used++);
  return places;
}

// The gated delta rule for a chain or a tree of rows. A piece of the state stays in the first-level cache while all
// the rows update it, so memory is read once and written at most once. Both widths are multiples of LANES.
struct DeltaRule {
  Heads q, k, v;  // Their axes are [batch, rows, heads, width]. Several value heads may share a key head.
  DeltaGates gates;
  std::span<const int> parents;  // A parent comes before its children, and -1 stands for `state`.
  const float* state;            // [batch, value heads, value width, key width]
  float* y;                      // It has v's shape.
  float* new_state;              // It may be null. Only a chain may ask for it.

  void operator()() const {
    const int64_t rows = v.shape[1], heads = v.shape[2], height = v.shape[3], width = k.shape[3];
    const int64_t piece = LANES * width, shared_by = heads / k.shape[2];
    const std::vector<int> places = state_places(parents);
    const int64_t pieces = 1 + *std::max_element(places.begin(), places.end());
    parallel(v.shape[0] * heads, ceil_div(FLOATS_PER_TASK, rows * height * width), [&](int64_t begin, int64_t end) {
      std::vector<Floats> scratch((pieces * piece + rows * width) / LANES);
      std::vector<float> strengths(rows);
      float *walked = reinterpret_cast<float*>(scratch.data()), *decays = walked + pieces * piece;
      for (int64_t task = begin; task < end; task++) {
        const int64_t b = task / heads, head = task % heads, key_head = head / shared_by;
        auto item = [&](int64_t t) { return (b * rows + t) * heads + head; };
        for (int64_t t = 0; t < rows; t++) {
          gates.decay(item(t), head, width, decays + t * width);
          strengths[t] = gates.strength(item(t));
        }
        for (int64_t channel = 0; channel < height; channel += LANES) {
          const int64_t at = (task * height + channel) * width;
          float* own = new_state ? new_state + at : walked;
          for (int64_t t = 0; t < rows; t++) {
            const float* from = parents[t] < 0 ? state + at : own + places[parents[t]] * piece;
            Floats read = delta_step(from, q.row(b, t, key_head), k.row(b, t, key_head),
                                     load<Floats>(v.row(b, t, head) + channel), decays + t * width, strengths[t], width,
                                     own + places[t] * piece);
            store(y + item(t) * height + channel, read);
          }
        }
      }
    });
  }
};

}  // namespace mlxspec
