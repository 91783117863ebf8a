// A Llama-style decoder block in two halves, made of the other kernels. It rounds exactly as they do one by one.
#pragma once

#include <tuple>

#include "matmul.h"
#include "rows.h"

namespace mlxspec {

inline void add_to(float* __restrict y, const float* __restrict x, int64_t size) {
  for (int64_t i = 0; i < size; i += LANES)
    store_some(y + i, load_some(y + i, size - i) + load_some(x + i, size - i), size - i);
}

struct Linear {
  Layout layout;
  const uint32_t* panels;
  const float* bias;  // may be null
};

// Applies each layer to the same rows. Layers of one kind share the rounding of x, and one job of the pool.
template <size_t N>
void apply(const float* x, int64_t rows, const std::pair<const Linear*, float*> (&layers)[N]) {
  Product products[N];
  for (size_t i = 0; i < N; i++) products[i] = {layers[i].first->layout, layers[i].first->panels, layers[i].second};
  auto kind = [&](size_t i) {
    const Layout& layout = products[i].layout;
    return std::tuple(layout.bits, layout.group, layout.real);
  };
  for (size_t first = 0, end = 1; first < N; first = end++) {
    while (end < N && kind(end) == kind(first)) end++;
    matmul({products + first, end - first}, x, rows);
  }
  for (const auto& [layer, y] : layers)
    for (int64_t row = 0, width = layer->layout.outputs; layer->bias && row < rows; row++)
      add_to(y + row * width, layer->bias, width);
}

struct Norm {
  const float* weight;  // null where the block has no such norm
  int64_t width;
  float eps;

  void operator()(const float* x, int64_t size, float* y) const {
    if (weight) rms_norm(x, weight, size / width, width, eps, y);
  }
};

// One sequence's cache for one block: [heads, capacity, width], with `filled` rows before the pass.
template <class T>
struct Span {
  int64_t filled, capacity;
  T *keys, *values;
};

struct DecoderBlock {
  Linear q, k, v, o, gate, up, down;
  Norm before_attention, before_mlp, q_norm, k_norm;
  const float* periods;
  Rotation turn;  // it has no pairs in a block without rotary embeddings
  int64_t head_width;
  float scale;
  int64_t window;  // zero if a row sees every earlier key

  int64_t width() const { return o.layout.outputs; }

  // Appends the rows' keys and values to the caches, and leaves their queries as [rows, heads, width].
  template <class T>
  void project(const float* x, int64_t rows, const std::vector<Rows>& sequences, const Span<T>* spans, Angles& angles,
               float* queries) const {
    const int64_t wide = q.layout.outputs, narrow = k.layout.outputs, size = rows * q.layout.inputs;
    float *normed = scratch(size + rows * (wide + 2 * narrow) + head_width), *qs = normed + size;
    float *ks = qs + rows * wide, *vs = ks + rows * narrow, *turned = vs + rows * narrow;
    before_attention(x, size, normed);
    apply(before_attention.weight ? normed : x, rows, {{&q, qs}, {&k, ks}, {&v, vs}});
    q_norm(qs, rows * wide, qs), k_norm(ks, rows * narrow, ks);
    const float* table = angles.of(sequences, periods, turn);
    for (const auto& own : sequences) {
      const Span<T>& span = *spans++;
      for (int64_t slot = span.filled; slot < span.filled + own.count; slot++, table += 2 * turn.pairs) {
        for (float* end = qs + wide; qs < end; qs += head_width, queries += head_width)
          turn.rotate(qs, head_width, table, queries);
        for (int64_t h = 0; h < narrow / head_width; h++, ks += head_width, vs += head_width) {
          turn.rotate(ks, head_width, table, turned);
          write(turned, span.keys + (h * span.capacity + slot) * head_width);
          write(vs, span.values + (h * span.capacity + slot) * head_width);
        }
      }
    }
  }

  // Adds the results of attention and then of the MLP to x.
  template <class T>
  void finish(float* x, int64_t rows, const std::vector<Rows>& sequences, const Span<T>* spans,
              const float* queries) const {
    const int64_t wide = q.layout.outputs, size = rows * width(), inner = rows * gate.layout.outputs;
    float *mixed = scratch(rows * wide + size + 2 * inner), *state = mixed + rows * wide;
    float *gates = state + size, *ups = gates + inner;
    for (int64_t at = 0; const auto& own : sequences) {
      attend(queries + at, own, *spans++, mixed + at);
      at += own.count * wide;
    }
    apply(mixed, rows, {{&o, state}});
    add_to(x, state, size);
    before_mlp(x, size, state);
    apply(state, rows, {{&gate, gates}, {&up, ups}});
    swiglu(gates, ups, inner, gates);
    apply(gates, rows, {{&down, state}});
    add_to(x, state, size);
  }

 private:
  static float* scratch(int64_t size) {
    static thread_local std::vector<Floats> floats;
    if (int64_t(floats.size()) * LANES < size) floats.resize(ceil_div(size, LANES));
    return reinterpret_cast<float*>(floats.data());
  }

  template <class T>
  void attend(const float* queries, const Rows& rows, const Span<T>& span, float* out) const {
    const int64_t wide = q.layout.outputs, kv_heads = k.layout.outputs / head_width, keys = span.filled + rows.count;
    auto cached = [&](const T* data) {
      return HeadsOf<T>{data, {1, kv_heads, keys, head_width}, {0, span.capacity * head_width, head_width}};
    };
    Heads own{queries, {1, wide / head_width, rows.count, head_width}, {0, head_width, wide}};
    std::vector<float> tails;
    std::vector<Sight> sights = rows.sights(span.filled, window, tails);
    attention<T>({own, cached(span.keys), cached(span.values), scale, true, {}, nullptr, out, sights.data()});
  }

  template <class T>
  void write(const float* from, T* to) const {
    for (int64_t d = 0; d < head_width; d += LANES) store_narrowed(to + d, load<Floats>(from + d));
  }
};

}  // namespace mlxspec
