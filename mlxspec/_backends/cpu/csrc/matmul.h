// y = x W^T, reading each weight once for a whole block of rows.
//
// A row of W is a record of 32-bit words. Unquantized, those are its values. Quantized, they are, for
// each group, MLX's packed words followed by the scale and the bias. PANEL records are interleaved
// word by word, so each vector lane belongs to one output and no sum crosses lanes.
//
// Each row of x is quantized and summed alone, in a fixed order: its result never depends on the others.
#pragma once

#include <span>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace mlxspec {

constexpr int PANEL = 2 * LANES;

struct Layout {
  int64_t outputs, inputs;
  int bits, group;  // bits is 0 for unquantized weights
  Real real;        // the type of the scales and biases, or of unquantized weights

  int64_t record_words() const {
    int real_bits = real == Real::float32 ? 32 : 16;
    return bits ? inputs / group * (group * bits + 2 * real_bits) / 32 : inputs * real_bits / 32;
  }
};

// [outputs, words] to [panels, words, PANEL], padded with zeros.
inline void interleave(const uint32_t* records, int64_t outputs, int64_t words, uint32_t* panels) {
  parallel(ceil_div(outputs, PANEL), 4, [&](int64_t begin, int64_t end) {
    uint32_t* to = panels + begin * words * PANEL;
    for (int64_t panel = begin; panel < end; panel++)
      for (int64_t word = 0; word < words; word++)
        for (int64_t row = panel * PANEL; row < (panel + 1) * PANEL; row++)
          *to++ = row < outputs ? records[row * words + word] : 0;
  });
}

// One row of W as floats.
inline void unpack_row(const Layout& layout, const uint32_t* panels, int64_t row, float* y) {
  const uint32_t* w = panels + row / PANEL * PANEL * layout.record_words() + row % PANEL;
  auto two_reals = [&](const uint32_t* at) {
    if (layout.real == Real::float32) return std::pair{load<float>(at), load<float>(at + PANEL)};
    return std::pair{lower_half(*at + Words{}, layout.real)[0], upper_half(*at + Words{}, layout.real)[0]};
  };
  const int words = layout.group * layout.bits / 32, real_words = layout.real == Real::float32 ? 2 : 1;
  for (float* end = y + layout.inputs; y < end; w += (words + real_words) * PANEL) {
    auto [first, second] = two_reals(w + words * PANEL);
    if (!layout.bits) *y++ = first, *y++ = second;
    for (int word = 0; word < words; word++)
      for (int shift = 0; shift < 32; shift += layout.bits)
        *y++ = (w[word * PANEL] >> shift & ((1 << layout.bits) - 1)) * first + second;
  }
}

// One group of one row of x as signed bytes, with its scale and its sum.
template <int GROUP>
struct Block {
  int32_t quads[GROUP / 4];
  float scale, sum;
};

template <int BITS, int GROUP, int TOP = 127>
APART void quantize(const float* x, Block<GROUP>& block) {
  Floats peak{}, poison{};
  UNROLL for (int i = 0; i < GROUP; i += LANES) {
    Floats v = load<Floats>(x + i);
    peak = larger(peak, larger(v, -v));
    poison += v * 0.0f;  // NaN if any input is not finite, so that the result is too
  }
  float top = reduce(peak, larger), inverse = top > 1e-30f ? TOP / top : 0;
  Ints total{};
  int8_t bytes[GROUP];
  UNROLL for (int i = 0; i < GROUP; i += LANES) {
    Ints q = (Ints)fma(load<Floats>(x + i), splat(inverse), splat(ROUNDER)) - (Ints)splat(ROUNDER);
    total += q;
    store_bytes(bytes + i, q);
  }
  // The low nibbles of a 4-bit word are its even columns, and the high nibbles its odd ones.
  typedef int8_t Sixteen __attribute__((vector_size(16)));
  UNROLL for (int i = 0; i < GROUP; i += 16) {
    Sixteen q = load<Sixteen>(bytes + i);
    if (BITS == 4) q = __builtin_shuffle(q, Sixteen{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15});
    store(block.quads + i / 4, q);
  }
  block.scale = top / TOP + sum(poison);
  block.sum = block.scale * sum(total);
}

// Asks for later weights while these are used.
INLINE void prefetch(const uint32_t* w) {
#if defined(MLXSPEC_AVX512) && defined(__SSE4A__)  // AMD
  UNROLL for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(w + 2048 + i, 0, 2);
#elif defined(MLXSPEC_AVX512) && !defined(__AVX512VNNI__)  // Skylake
  UNROLL for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(w + 1024 + i, 0, 2);
#elif defined(MLXSPEC_AVX512)
  // The next 32 kB, a little from each of its pages in turn: a newer Xeon keeps more reads in flight that way.
  constexpr uintptr_t PAGE = 4096, PAGES = 8, WINDOW = PAGE * PAGES, STEP = PANEL * 4;
  uintptr_t at = reinterpret_cast<uintptr_t>(w), step = at % WINDOW / STEP;
  auto ahead = reinterpret_cast<const char*>(at / WINDOW * WINDOW + WINDOW + step % PAGES * PAGE + step / PAGES * STEP);
  UNROLL for (uintptr_t i = 0; i < STEP; i += 64) __builtin_prefetch(ahead + i, 0, 2);
#else
  __builtin_prefetch(w + 1024);
#endif
}

// Seven bits, which only training uses, are stored as eight.
constexpr int group_words(int bits, int group) { return group * (bits == 4 ? 4 : 8) / 32; }

// The integer products of one group of a panel with ROWS blocks.
template <int BITS, int GROUP, int ROWS>
INLINE void group_products(const uint32_t* w, const Block<GROUP>* x, ByteDot (&dots)[ROWS][2]) {
  constexpr int WORDS = group_words(BITS, GROUP);
  auto add = [&](Words left, Words right, int quad) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      Ints four = x[r].quads[quad] + Ints{};
      dots[r][0].add(left, four);
      dots[r][1].add(right, four);
      if (BITS == 7 || quad % 8 == 7) dots[r][0].carry(), dots[r][1].carry();
    }
  };
  constexpr uint32_t LOW = 0x0f0f0f0f;
  if constexpr (BITS == 8 && !ByteDot::WHOLE_BYTES) {  // high nibbles first, then the low ones below
    UNROLL for (int i = 0; i < WORDS; i++)
      add(load<Words>(w + i * PANEL) >> 4 & LOW, load<Words>(w + i * PANEL + LANES) >> 4 & LOW, i);
    UNROLL for (int r = 0; r < ROWS; r++) dots[r][0].total *= 16, dots[r][1].total *= 16;
  }
  UNROLL for (int i = 0; i < WORDS; i++) {
    if (BITS != 7) prefetch(w + i * PANEL);
    Words left = load<Words>(w + i * PANEL), right = load<Words>(w + i * PANEL + LANES);
    if constexpr (BITS == 4) {
      add(left & LOW, right & LOW, 2 * i);
      add(left >> 4 & LOW, right >> 4 & LOW, 2 * i + 1);
    } else if constexpr (BITS == 7 || ByteDot::WHOLE_BYTES) {
      add(left, right, i);
    } else {
      add(left & LOW, right & LOW, i);
    }
  }
}

template <int ROWS>
INLINE void store_tile(const Floats (&sums)[ROWS][2], float* y, int64_t stride, int64_t columns) {
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int c = 0; c < 2; c++) store_some(y + r * stride + c * LANES, sums[r][c], columns - c * LANES);
}

template <int BITS, int GROUP, int ROWS>
APART void quantized_tile(const Layout& layout, const uint32_t* w, const Block<GROUP>* x, float* y, int64_t columns) {
  Floats sums[ROWS][2] = {};
  const Real real = layout.real;
  for (int64_t groups = layout.inputs / GROUP; groups > 0; groups--, x += ROWS) {
    ByteDot dots[ROWS][2];
    group_products<BITS>(w, x, dots);
    w += group_words(BITS, GROUP) * PANEL;
    prefetch(w);
    auto accumulate = [&](Real real) __attribute__((always_inline)) {
      UNROLL for (int c = 0; c < 2; c++) {
        Words word = load<Words>(w + c * LANES);
        Floats scale = real == Real::float32 ? (Floats)word : lower_half(word, real);
        Floats bias = real == Real::float32 ? load<Floats>(w + PANEL + c * LANES) : upper_half(word, real);
        UNROLL for (int r = 0; r < ROWS; r++) {
          Floats biased = fma(bias, splat(x[r].sum), sums[r][c]);
          sums[r][c] = fma(to_floats(dots[r][c].total) * x[r].scale, scale, biased);
        }
      }
      w += real == Real::float32 ? 2 * PANEL : PANEL;
    };
    if (real == Real::bfloat16) [[likely]]
      accumulate(Real::bfloat16);
    else
      accumulate(real);
  }
  store_tile(sums, y, layout.outputs, columns);
}

template <Real REAL, int ROWS>
APART void dense_tile(const Layout& layout, const uint32_t* w, const float* x, float* y, int64_t columns) {
  Floats sums[ROWS][2] = {};
  const int64_t inputs = layout.inputs;
  auto add = [&](Floats left, Floats right, int64_t k) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      Floats value = splat(x[r * inputs + k]);
      sums[r][0] = fma(left, value, sums[r][0]);
      sums[r][1] = fma(right, value, sums[r][1]);
    }
  };
  for (int64_t k = 0; k < inputs; w += PANEL) {
    prefetch(w);
    Words left = load<Words>(w), right = load<Words>(w + LANES);
    if constexpr (REAL == Real::float32) {
      add((Floats)left, (Floats)right, k++);
    } else {
      add(lower_half(left, REAL), lower_half(right, REAL), k++);
      add(upper_half(left, REAL), upper_half(right, REAL), k++);
    }
  }
  store_tile(sums, y, layout.outputs, columns);
}

// One matrix, and where its product goes.
struct Product {
  Layout layout;
  const uint32_t* w;
  float* y;
};

// Matrices that multiply the same rows, and whose layouts differ only in their outputs. They make one job.
using Products = std::span<const Product>;

// Calls tile(ROWS, layout, first row, panel, its corner of y, columns left) for every tile of every y.
template <class F>
void each_tile(Products products, int64_t rows, F tile) {
  const int64_t panel_words = products[0].layout.record_words() * PANEL;
  int64_t panels = 0;
  for (const auto& product : products) panels += ceil_div(product.layout.outputs, PANEL);
  parallel(panels, ceil_div(8192, panel_words), [&](int64_t begin, int64_t end) {
    for (const auto& [layout, w, y] : products) {
      const int64_t own = ceil_div(layout.outputs, PANEL);
      for (int64_t panel = std::max<int64_t>(begin, 0); panel < std::min(end, own); panel++)
        for (int64_t row = 0, column = panel * PANEL; row < rows; row += TILE)
          with_constant<TILE>(std::min<int64_t>(TILE, rows - row), [&](auto height) {
            float* corner = y + row * layout.outputs + column;
            tile(height, layout, row, w + panel * panel_words, corner, layout.outputs - column);
          });
      begin -= own, end -= own;
    }
  });
}

// Blocks are stored as [tiles, groups, rows of the tile].
constexpr int64_t block_index(int64_t row, int64_t group, int64_t rows, int64_t groups) {
  int64_t first = row / TILE * TILE;
  return first * groups + group * std::min<int64_t>(TILE, rows - first) + row - first;
}

template <int BITS, int GROUP>
void multiply_blocks(Products products, const Block<GROUP>* blocks, int64_t rows) {
  each_tile(products, rows, [&](auto height, auto& layout, int64_t row, auto panel, float* out, int64_t columns) {
    quantized_tile<BITS, GROUP, height()>(layout, panel, blocks + row * (layout.inputs / GROUP), out, columns);
  });
}

template <int BITS, int GROUP>
void quantized_matmul(Products products, const float* x, int64_t rows) {
  const int64_t inputs = products[0].layout.inputs, groups = inputs / GROUP;
  static thread_local std::vector<Block<GROUP>> scratch;
  if (int64_t(scratch.size()) < rows * groups) scratch.resize(rows * groups);
  Block<GROUP>* blocks = scratch.data();
  parallel(rows, ceil_div(16384, inputs), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++)
      for (int64_t g = 0; g < groups; g++)
        quantize<BITS>(x + row * inputs + g * GROUP, blocks[block_index(row, g, rows, groups)]);
  });
  multiply_blocks<BITS>(products, blocks, rows);
}

template <Real REAL>
void dense_matmul(Products products, const float* x, int64_t rows) {
  each_tile(products, rows, [&](auto height, auto& layout, int64_t row, auto panel, float* out, int64_t columns) {
    dense_tile<REAL, height()>(layout, panel, x + row * layout.inputs, out, columns);
  });
}

inline void matmul(Products products, const float* x, int64_t rows) {
  const Layout& layout = products[0].layout;
  auto kernel = dense_matmul<Real::float32>;
  if (layout.real == Real::float16) kernel = dense_matmul<Real::float16>;
  if (layout.real == Real::bfloat16) kernel = dense_matmul<Real::bfloat16>;
  if (layout.bits == 4) kernel = layout.group == 32 ? quantized_matmul<4, 32> : quantized_matmul<4, 64>;
  if (layout.bits == 8) kernel = layout.group == 32 ? quantized_matmul<8, 32> : quantized_matmul<8, 64>;
  kernel(products, x, rows);
}

inline void matmul(const Layout& layout, const uint32_t* w, const float* x, int64_t rows, float* y) {
  const Product product[] = {{layout, w, y}};
  matmul(product, x, rows);
}

}  // namespace mlxspec
