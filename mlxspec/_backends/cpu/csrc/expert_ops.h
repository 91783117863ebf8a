// The kernels for experts as MLX primitives.
#pragma once

#include "experts.h"
#include "mlx/utils.h"
#include "primitive.h"

namespace mlxspec {

inline int64_t count_matrices(const mx::array& panels, const Layout& layout) {
  const size_t each = Matrices{layout}.words_each();
  require(panels.dtype() == mx::uint32 && each > 0 && panels.size() > 0 && panels.size() % each == 0,
          "the weights do not fit their layout");
  return panels.size() / each;
}

// The place in an array of shape `own` of the item that broadcasting puts at `index` in one of shape `whole`.
inline int64_t before_broadcast(int64_t index, const mx::Shape& own, const mx::Shape& whole) {
  int64_t place = 0, step = 1;
  for (size_t back = 1; back <= own.size(); back++) {
    const int64_t size = own[own.size() - back];
    place += index % size * step;
    step *= size;
    index /= whole[whole.size() - back];
  }
  return place;
}

// As in mx.gather_mm, x is [..., rows, inputs], and its leading axes are broadcast with those of `ids`.
// An id past the end gets the last expert.
inline mx::array expert_matmul_op(const mx::array& x, const mx::array& ids, const mx::array& panels,
                                  const Layout& layout) {
  require(x.ndim() >= 2 && x.shape(-1) == layout.inputs, "expert_matmul: the input's width does not fit the weights");
  const int64_t last = count_matrices(panels, layout) - 1;
  const mx::Shape given(x.shape().begin(), x.shape().end() - 2), batch = mx::broadcast_shapes(given, ids.shape());
  const mx::array chosen = mx::broadcast_to(mx::astype(ids, mx::uint32), batch);
  const int height = x.shape(-2);
  mx::Shape shape = batch;
  shape.push_back(height);
  shape.push_back(layout.outputs);
  return lazy("ExpertMatmul", shape, {f32(x), chosen, panels}, [=, count = chosen.size()](Inputs& in, float* y) {
    const float* sources = in.flat(0);
    const uint32_t* expert = in.flat<uint32_t>(1);
    const Matrices experts{layout, in.flat<uint32_t>(2)};
    std::vector<RoutedRow> rows;
    for (size_t i = 0; i < count; i++) {
      const float* from = sources + before_broadcast(i, given, batch) * height * layout.inputs;
      for (int row = 0; row < height; row++, y += layout.outputs)
        rows.push_back(experts.route(std::min<int64_t>(expert[i], last), from + row * layout.inputs, y));
    }
    expert_matmul(std::move(rows));
  });
}

// The matrices are the router, and the experts' gate, up and down. A shared expert's own gate and its three may follow.
inline mx::array mixture_op(const mx::array& x, Arrays panels, const std::vector<Layout>& layouts, int active,
                            bool normalized) {
  const size_t count = panels.size();
  require(x.ndim() > 0 && (count == 4 || count == 8) && layouts.size() == count, "mixture: parts are missing");
  const int64_t width = x.shape(-1);
  auto is = [&](size_t i, int64_t matrices, int64_t outputs, int64_t inputs) {
    return count_matrices(panels[i], layouts[i]) == matrices && layouts[i].outputs == outputs &&
           layouts[i].inputs == inputs;
  };
  auto fits = [&](size_t router, int64_t experts) {
    const int64_t inner = layouts[router + 1].outputs;
    return is(router, 1, experts, width) && is(router + 1, experts, inner, width) &&
           is(router + 2, experts, inner, width) && is(router + 3, experts, width, inner);
  };
  require(fits(0, layouts[0].outputs) && (count == 4 || fits(4, 1)) && active > 0 && active <= layouts[0].outputs,
          "mixture: the shapes do not agree");
  panels.push_back(f32(x));
  return lazy("Mixture", x.shape(), std::move(panels), [=, rows = x.size() / width](Inputs& in, float* y) {
    auto part = [&](size_t i) { return Matrices{layouts[i], in.flat<uint32_t>(i)}; };
    Mixture mixture{part(0), {part(1), part(2), part(3)}, std::nullopt, active, normalized};
    if (count == 8) mixture.shared = Mixture::Shared{part(4), {part(5), part(6), part(7)}};
    mixture(in.flat(count), rows, y);
  });
}

}  // namespace mlxspec
