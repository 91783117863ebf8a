// The kernels for linear attention and for experts as MLX primitives, with their Python binding.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "experts.h"
#include "mlx/utils.h"
#include "primitive.h"
#include "recurrent.h"

namespace mlxspec {

// Its inputs are q, k, v, a, b, A_log, dt_bias and the state. It gives y, and the new state if it has a second output.
class GatedDelta : public mx::Primitive {
 public:
  GatedDelta(DeltaGates gates, std::vector<int> parents)
      : Primitive(mx::default_stream(mx::Device::cpu)), gates_(gates), parents_(std::move(parents)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (auto& out : outputs) allocate(out);
    float *y = outputs[0].data<float>(), *state = outputs.size() > 1 ? outputs[1].data<float>() : nullptr;
    dispatch(stream(), inputs, [form = gates_, parents = parents_, y, state](Inputs& in) {
      DeltaGates gates = form;
      gates.a = in.flat(3), gates.b = in.flat(4), gates.a_log = in.flat(5), gates.dt_bias = in.flat(6);
      DeltaRule{in.heads(0), in.heads(1), in.heads(2), gates, parents, in.flat(7), y, state}();
    });
  }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("mlxspec's kernels run on the CPU"); }
  const char* name() const override { return "GatedDelta"; }

 private:
  DeltaGates gates_;
  std::vector<int> parents_;
};

// Without `tree`, the rows are a chain, and the new state is returned too.
inline Arrays gated_delta_op(Arrays inputs, std::optional<float> lower_bound, float max_strength,
                             const std::optional<std::vector<int>>& tree) {
  require(inputs.size() == 8 && inputs[0].ndim() == 4 && inputs[2].ndim() == 4, "gated_delta: inputs are missing");
  for (auto& input : inputs) input = f32(input);
  const mx::array &q = inputs[0], &k = inputs[1], &v = inputs[2], &a = inputs[3], &b = inputs[4], &state = inputs[7];
  const int batch = v.shape(0), rows = v.shape(1), heads = v.shape(2), height = v.shape(3), width = q.shape(3);
  const bool per_channel = a.ndim() == 4;
  const size_t gate_width = per_channel ? width : 1;
  require(q.size() > 0 && v.size() > 0 && q.shape() == k.shape() && q.shape(0) == batch && q.shape(1) == rows &&
              heads % q.shape(2) == 0 && width % LANES == 0 && height % LANES == 0 &&
              b.shape() == mx::Shape{batch, rows, heads} && a.size() == b.size() * gate_width &&
              int(inputs[5].size()) == heads && inputs[6].size() == heads * gate_width &&
              state.shape() == mx::Shape{batch, heads, height, width},
          "gated_delta: the shapes do not agree");
  require(!tree || int(tree->size()) == rows, "gated_delta: the tree does not fit the rows");
  std::vector<int> parents(rows);
  for (int row = 0; row < rows; row++) {
    parents[row] = tree ? (*tree)[row] : row - 1;
    require(parents[row] < row, "gated_delta: a parent must come before its children");
  }
  std::vector<mx::Shape> shapes{v.shape()};
  if (!tree) shapes.push_back(state.shape());
  DeltaGates gates{.per_channel = per_channel, .lower_bound = lower_bound, .max_strength = max_strength};
  return mx::array::make_arrays(shapes, std::vector(shapes.size(), mx::float32),
                                std::make_shared<GatedDelta>(gates, std::move(parents)), inputs);
}

inline mx::array convolve_op(const mx::array& x, const mx::array& weight) {
  require(x.ndim() == 3 && weight.ndim() == 3 && weight.shape(0) == x.shape(2) && weight.shape(2) == 1 &&
              weight.shape(1) > 0 && weight.shape(1) <= x.shape(1),
          "convolve: the shapes do not agree");
  const int batch = x.shape(0), taps = weight.shape(1), rows = x.shape(1) - taps + 1, channels = x.shape(2);
  return lazy("ShortConvolution", {batch, rows, channels}, {f32(x), f32(weight)},
              [=](Inputs& in, float* y) { convolve(in.flat(0), in.flat(1), batch, rows, channels, taps, y); });
}

template <class F>
mx::array elementwise_op(const char* name, const mx::array& x, F f) {
  return lazy(name, x.shape(), {f32(x)},
              [f, size = x.size()](Inputs& in, float* y) { elementwise(in.flat(0), size, y, f); });
}

// As in mx.gather_mm, x is [..., rows, inputs], and its leading axes are broadcast with those of `ids`.
// An id past the end gets the last expert.
inline mx::array expert_matmul_op(const mx::array& x, const mx::array& ids, const mx::array& panels,
                                  const Layout& layout) {
  require(x.ndim() >= 2 && x.shape(-1) == layout.inputs, "expert_matmul: the input's width does not fit the weights");
  const int64_t each = ceil_div(layout.outputs, PANEL) * PANEL * layout.record_words(), experts = panels.size() / each;
  require(panels.dtype() == mx::uint32 && experts > 0 && panels.size() % each == 0,
          "the weights do not fit their layout");
  const mx::Shape given(x.shape().begin(), x.shape().end() - 2), batch = mx::broadcast_shapes(given, ids.shape());
  const mx::array chosen = mx::broadcast_to(mx::astype(ids, mx::uint32), batch);
  const int height = x.shape(-2);
  mx::Shape shape = batch;
  shape.push_back(height);
  shape.push_back(layout.outputs);
  return lazy("ExpertMatmul", shape, {f32(x), chosen, panels}, [=, count = chosen.size()](Inputs& in, float* y) {
    const float* from = in.flat(0);
    const uint32_t* expert = in.flat<uint32_t>(1);
    std::vector<RoutedRow> rows;
    for (size_t i = 0; i < count; i++) {
      int64_t source = 0, step = height, rest = i;
      for (size_t back = 1; back <= given.size(); back++) {
        const int64_t size = given[given.size() - back];
        source += rest % size * step;
        step *= size;
        rest /= batch[batch.size() - back];
      }
      for (int row = 0; row < height; row++, y += layout.outputs)
        rows.push_back({std::min<int64_t>(expert[i], experts - 1), from + (source + row) * layout.inputs, y});
    }
    expert_matmul(layout, in.flat<uint32_t>(2), std::move(rows));
  });
}

inline void bind_hybrid(nanobind::module_& m) {
  using nanobind::arg;
  m.def("gated_delta", gated_delta_op, arg(), arg().none(), arg(), arg().none());
  m.def("convolve", convolve_op);
  m.def("sigmoid",
        [](const mx::array& x) { return elementwise_op("Logistic", x, [](Floats v) { return sigmoid(v); }); });
  m.def("silu", [](const mx::array& x) { return elementwise_op("SiLU", x, [](Floats v) { return v * sigmoid(v); }); });
  m.def("expert_matmul", expert_matmul_op);
}

}  // namespace mlxspec
