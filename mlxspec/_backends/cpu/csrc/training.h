// What training needs beyond inference: products of two activations, softmax, and gradients.
#pragma once

#include "matmul.h"
#include "rowwise.h"

namespace mlxspec {

struct Matrix {
  const float* data;
  int64_t rows, width, row_stride, column_stride;
};

constexpr int GEMM_GROUP = 64;
// Where whole bytes would take two passes, the right side has seven bits. ZERO makes it unsigned.
constexpr int GEMM_BITS = ByteDot::WHOLE_BYTES ? 8 : 7, ZERO = 1 << (GEMM_BITS - 1);

// Calls take(row, group, block) for rows [first, first + count) of m, with zeros past its edges.
template <int TOP, class F>
void quantize_rows(const Matrix& m, int64_t first, int count, F take) {
  float tile[PANEL][GEMM_GROUP];
  for (int64_t k = 0; k < m.width; k += GEMM_GROUP) {
    int64_t rows = std::min<int64_t>(count, m.rows - first), width = std::min<int64_t>(GEMM_GROUP, m.width - k);
    const float* corner = m.data + first * m.row_stride + k * m.column_stride;
    if (rows < count || width < GEMM_GROUP) std::memset(tile, 0, sizeof tile);
    if (m.column_stride == 1)
      for (int64_t r = 0; r < rows; r++) std::memcpy(tile[r], corner + r * m.row_stride, 4 * width);
    else
      for (int64_t i = 0; i < width; i++) {
        __builtin_prefetch(corner + (i + 16) * m.column_stride);
        __builtin_prefetch(corner + (i + 16) * m.column_stride + PANEL / 2);
        for (int64_t r = 0; r < rows; r++) tile[r][i] = corner[r * m.row_stride + i * m.column_stride];
      }
    for (int r = 0; r < count; r++) {
      Block<GEMM_GROUP> block;
      quantize<8, GEMM_GROUP, TOP>(tile[r], block);
      take(first + r, k / GEMM_GROUP, block);
    }
  }
}

// y = a b^T with both sides rounded to bytes in groups. That is several times faster than float32,
// and its error, about 1%, is far below a gradient's noise.
inline void gemm(const Matrix& a, const Matrix& b, float* y) {
  const int64_t groups = ceil_div(a.width, GEMM_GROUP), panels = ceil_div(b.rows, PANEL);
  const Layout layout{b.rows, groups * GEMM_GROUP, 8, GEMM_GROUP, Real::float32};
  static thread_local std::vector<Block<GEMM_GROUP>> left;
  static thread_local std::vector<Words> right;
  left.resize(std::max<size_t>(left.size(), a.rows * groups));
  right.resize(std::max<size_t>(right.size(), panels * layout.record_words() * PANEL / LANES));
  Block<GEMM_GROUP>* blocks = left.data();
  uint32_t* w = reinterpret_cast<uint32_t*>(right.data());

  const int64_t strips = ceil_div(a.rows, PANEL);
  parallel(strips + panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < std::min(end, strips); item++)
      quantize_rows<127>(a, item * PANEL, std::min<int64_t>(PANEL, a.rows - item * PANEL),
                    [&](int64_t row, int64_t g, auto& block) { blocks[block_index(row, g, a.rows, groups)] = block; });
    for (int64_t item = std::max(begin, strips); item < end; item++)
      quantize_rows<ZERO - 1>(b, (item - strips) * PANEL, PANEL, [&](int64_t row, int64_t g, auto& block) {
        uint32_t* to = w + (row / PANEL * groups + g) * (GEMM_GROUP / 4 + 2) * PANEL + row % PANEL;
        constexpr uint32_t EACH = 0x01010101;
        for (int32_t quad : block.quads) *to = (quad ^ ZERO * EACH) & (2 * ZERO - 1) * EACH, to += PANEL;
        store(to, block.scale);
        store(to + PANEL, -ZERO * block.scale);
      });
  });
  const int64_t band = std::max<int64_t>(1, 6000 / groups / TILE) * TILE;  // rows of a that stay in the L2 cache
  for (int64_t row = 0; row < a.rows; row += band)
    multiply_blocks<GEMM_BITS>({{{layout, w, y + row * b.rows}}}, blocks + row * groups, std::min(band, a.rows - row));
}

// Calls f(offset of the row) for each row.
template <class F>
void each_row(int64_t rows, int64_t width, F f) {
  parallel(rows, ceil_div(FLOATS_PER_TASK, width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) f(row * width);
  });
}

inline float dot(const float* a, const float* b, int64_t width) {
  Floats total{};
  for (int64_t i = 0; i < width; i += LANES)
    total = fma(load_some(a + i, width - i), load_some(b + i, width - i), total);
  return sum(total);
}

inline void softmax(const float* x, int64_t rows, int64_t width, float* y) {
  each_row(rows, width, [&](int64_t at) {
    const int64_t whole = width / LANES * LANES;
    Floats tail = splat(-INFINITY), total{};
    std::memcpy(&tail, x + at + whole, 4 * (width - whole));
    Floats peaks = tail;
    for (int64_t i = 0; i < whole; i += LANES) peaks = larger(peaks, load<Floats>(x + at + i));
    float peak = reduce(peaks, larger);
    for (int64_t i = 0; i < width; i += LANES) {
      Floats shifted = (i < whole ? load<Floats>(x + at + i) : tail) - peak;
      Floats weights = shifted < -40.0f ? Floats{} : exp(shifted);  // so that gradients stay clear of denormals
      total += weights;
      store_some(y + at + i, weights, width - i);
    }
    float scale = 1 / sum(total);
    for (int64_t i = 0; i < width; i++) y[at + i] *= scale;
  });
}

inline void softmax_gradient(const float* p, const float* dp, int64_t rows, int64_t width, float* dx) {
  each_row(rows, width, [&](int64_t at) {
    float mean = dot(p + at, dp + at, width);
    for (int64_t i = 0; i < width; i += LANES)
      store_some(dx + at + i, load_some(p + at + i, width - i) * (load_some(dp + at + i, width - i) - mean), width - i);
  });
}

// Of an RMS norm without its weight.
inline void norm_gradient(const float* x, const float* dy, int64_t rows, int64_t width, float eps, float* dx) {
  each_row(rows, width, [&](int64_t at) {
    float scale = 1 / std::sqrt(dot(x + at, x + at, width) / width + eps);
    float along = dot(x + at, dy + at, width) / width * scale * scale;
    for (int64_t i = 0; i < width; i += LANES)
      store_some(dx + at + i, (load_some(dy + at + i, width - i) - load_some(x + at + i, width - i) * along) * scale,
                 width - i);
  });
}

// Of swiglu(gate, x) with respect to the gate.
inline void gate_gradient(const float* gate, const float* x, const float* dy, int64_t rows, int64_t width, float* dx) {
  each_row(rows, width, [&](int64_t at) {
    for (int64_t i = 0; i < width; i += LANES) {
      Floats g = load_some(gate + at + i, width - i), s = 1.0f / (1.0f + exp(-g));
      Floats outer = load_some(x + at + i, width - i) * load_some(dy + at + i, width - i);
      store_some(dx + at + i, outer * s * (1.0f + g * (1.0f - s)), width - i);
    }
  });
}

// The next LANES integers of a matrix that is packed as MLX packs it.
template <int BITS>
INLINE Floats codes(const uint8_t* packed) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    uint64_t ends[2] = {};
    std::memcpy(ends, packed, LANES * BITS / 8);
    Words words{uint32_t(ends[I * BITS / 64] >> (I * BITS / 32 % 2 * 32))...};
    return to_floats((Ints)(words >> Words{I * BITS % 32 ...} & ((1 << BITS) - 1)));
  }(std::make_integer_sequence<int, LANES>{});
}

template <int BITS>
void dequantize(const uint8_t* packed, const float* scales, const float* biases, int64_t groups, int size, float* w) {
  each_row(groups, size, [&](int64_t at) {
    const Floats scale = splat(scales[at / size]), bias = splat(biases[at / size]);
    for (int64_t i = at; i < at + size; i += LANES) store(w + i, fma(codes<BITS>(packed + i * BITS / 8), scale, bias));
  });
}

// Of each group's scale and then its bias, from the gradient of the dequantized matrix.
template <int BITS>
void group_gradients(const uint8_t* packed, const float* dw, int64_t groups, int size, float* pairs) {
  each_row(groups, size, [&](int64_t at) {
    Floats scale{}, bias{};
    for (int64_t i = at; i < at + size; i += LANES) {
      scale = fma(codes<BITS>(packed + i * BITS / 8), load<Floats>(dw + i), scale);
      bias += load<Floats>(dw + i);
    }
    pairs[at / size * 2] = sum(scale);
    pairs[at / size * 2 + 1] = sum(bias);
  });
}

}  // namespace mlxspec
