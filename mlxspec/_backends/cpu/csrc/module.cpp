// The kernels as MLX primitives, and their Python binding. Shapes are checked here, when the graph is built.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "block_op.h"
#include "cache_ops.h"
#include "hybrid_ops.h"

namespace nb = nanobind;
using namespace mlxspec;

namespace {

mx::array interleave_op(const mx::array& records) {
  require(records.ndim() == 2 && records.dtype() == mx::uint32, "interleave: records must be a uint32 matrix");
  int outputs = records.shape(0), words = records.shape(1), panels = ceil_div(outputs, PANEL);
  auto body = [=](Inputs& in, float* y) {
    interleave(in.flat<uint32_t>(0), outputs, words, reinterpret_cast<uint32_t*>(y));
  };
  return lazy("Interleave", {panels, words, PANEL}, {records}, body, mx::uint32);
}

// An array like `like`, but with this many rows. Its values are undefined.
mx::array empty_rows_op(const mx::array& like, int rows) {
  require(like.ndim() >= 2 && rows >= 0, "empty_rows: the array has no rows");
  mx::Shape shape = like.shape();
  shape.end()[-2] = rows;
  return lazy("Empty", shape, {}, [](Inputs&, float*) {}, like.dtype());
}

// An id past either end gets the nearest row.
mx::array lookup_op(const mx::array& ids, const mx::array& panels, const Layout& layout) {
  require_fit(panels, layout);
  mx::Shape shape = ids.shape();
  shape.push_back(layout.inputs);
  return lazy("Lookup", shape, {mx::astype(ids, mx::int32), panels}, [=, count = ids.size()](Inputs& in, float* y) {
    const int32_t* rows = in.flat<int32_t>(0);
    const uint32_t* w = in.flat<uint32_t>(1);
    for (size_t i = 0; i < count; i++)
      unpack_row(layout, w, std::clamp<int64_t>(rows[i], 0, layout.outputs - 1), y + i * layout.inputs);
  });
}

mx::array matmul_op(const mx::array& x, const mx::array& panels, const Layout& layout) {
  require(x.ndim() > 0 && x.shape(-1) == layout.inputs, "matmul: the input's width does not fit the weights");
  require_fit(panels, layout);
  mx::Shape shape = x.shape();
  shape.back() = layout.outputs;
  int64_t rows = x.size() / layout.inputs;
  return lazy("PackedMatmul", shape, {f32(x), panels},
              [=](Inputs& in, float* y) { matmul(layout, in.flat<uint32_t>(1), in.flat(0), rows, y); });
}

mx::array rms_norm_op(const mx::array& x, const std::optional<mx::array>& weight, float eps) {
  require(x.ndim() > 0 && x.shape(-1) > 0, "rms_norm: the input has no width");
  int64_t width = x.shape(-1), rows = x.size() / width;
  require(!weight || int64_t(weight->size()) == width, "rms_norm: the weight does not fit the input");
  Arrays inputs{f32(x)};
  if (weight) inputs.push_back(f32(*weight));
  return lazy("RowNorm", x.shape(), inputs,
              [=](Inputs& in, float* y) { rms_norm(in.flat(0), in.flat(1), rows, width, eps, y); });
}

mx::array swiglu_op(const mx::array& gate, const mx::array& x) {
  Arrays inputs = mx::broadcast_arrays({f32(gate), f32(x)});
  int64_t size = inputs[0].size();
  return lazy("SwiGLU", inputs[0].shape(), inputs,
              [=](Inputs& in, float* y) { swiglu(in.flat(0), in.flat(1), size, y); });
}

mx::array gumbel_op(const std::vector<int>& shape, const mx::array& key) {
  require(key.dtype() == mx::uint32 && key.size() == 2, "gumbel: the key must be two words");
  int64_t size = std::accumulate(shape.begin(), shape.end(), int64_t(1), std::multiplies());
  return lazy("Gumbel", mx::Shape(shape.begin(), shape.end()), {key},
              [=](Inputs& in, float* y) { gumbel(in.flat<uint32_t>(0), size, y); });
}

mx::array argmax_op(const mx::array& x) {
  require(x.ndim() == 2 && x.size() > 0, "argmax: the input must be a matrix");
  auto body = [rows = x.shape(0), width = int64_t(x.shape(1))](Inputs& in, float* y) {
    const float* from = in.flat(0);
    for (int row = 0; row < rows; row++) store(y + row, argmax(from + row * width, width));
  };
  return lazy("RowArgmax", {x.shape(0)}, {f32(x)}, body, mx::int32);
}

mx::array top_k_op(const mx::array& x, int count) {
  require(x.ndim() == 2 && count > 0 && x.shape(1) > 0, "top_k: the input must be a matrix");
  int rows = x.shape(0), width = x.shape(1), kept = std::min(count, width);
  auto body = [=](Inputs& in, float* y) {
    const float* from = in.flat(0);
    for (int64_t row = 0; row < rows; row++)
      top_k(from + row * width, width, kept, reinterpret_cast<int32_t*>(y) + row * kept);
  };
  return lazy("RowTopK", {rows, kept}, {f32(x)}, body, mx::int32);
}

mx::array logsumexp_op(const mx::array& x) {
  require(x.ndim() == 2 && x.size() > 0, "logsumexp: the input must be a matrix");
  auto body = [rows = x.shape(0), width = int64_t(x.shape(1))](Inputs& in, float* y) {
    const float* from = in.flat(0);
    for (int row = 0; row < rows; row++) y[row] = logsumexp(from + row * width, width);
  };
  return lazy("RowLogSumExp", {x.shape(0), 1}, {f32(x)}, body);
}

mx::array rope_op(const mx::array& x, const mx::array& offset, const mx::array& periods, bool adjacent, float scale) {
  require(x.ndim() == 4 && 2 * int64_t(periods.size()) <= x.shape(3), "rope: the input does not fit the periods");
  Rotation turn{int64_t(periods.size()), adjacent, scale};
  mx::array offsets = mx::astype(offset, mx::int32);
  if (int64_t(offsets.size()) != x.shape(0)) offsets = mx::broadcast_to(offsets, {x.shape(0)});
  return lazy("Rotate", x.shape(), {f32(x), offsets, f32(periods)},
              [=](Inputs& in, float* y) { rope(in.heads(0), in.flat<int32_t>(1), in.flat(2), turn, y); });
}

mx::array attention_op(const mx::array& q, const mx::array& k, const mx::array& v, float scale, bool causal,
                       const std::optional<mx::array>& bias, const std::optional<mx::array>& sinks) {
  require(q.ndim() == 4 && k.ndim() == 4 && v.ndim() == 4, "attention: inputs must have four axes");
  int batch = q.shape(0), heads = q.shape(1), rows = q.shape(2), keys = k.shape(2);
  require(k.size() > 0 && k.shape(0) == batch && heads % k.shape(1) == 0 && k.shape(3) == q.shape(3) &&
              v.shape(0) == batch && v.shape(1) == k.shape(1) && v.shape(2) == keys && (!causal || keys >= rows) &&
              k.shape(3) % LANES == 0 && v.shape(3) % LANES == 0 && (!sinks || int(sinks->size()) == heads),
          "attention: the shapes do not agree");
  mx::Dtype cache = k.dtype() == mx::float16 && v.dtype() == mx::float16 ? mx::float16 : mx::float32;
  Arrays inputs{f32(q), mx::astype(k, cache), mx::astype(v, cache)};
  if (bias) inputs.push_back(mx::broadcast_to(f32(*bias), {batch, heads, rows, keys}));
  if (sinks) inputs.push_back(f32(*sinks));
  auto body = [=, biased = bias.has_value()](Inputs& in, float* y) {
    with_element(cache, [&]<class T>(T) {
      Heads added = biased ? in.heads(3) : Heads{};
      attention<T>({in.heads(0), in.heads<T>(1), in.heads<T>(2), scale, causal, added, in.flat(3 + biased), y});
    });
  };
  // Stored token by token, so the caller's own transpose and reshape copy nothing.
  return mx::transpose(lazy("Attend", {batch, rows, heads, v.shape(3)}, inputs, body), {0, 2, 1, 3});
}

mx::array gemm_op(const mx::array& a, const mx::array& b) {
  require(a.ndim() >= 2 && a.ndim() == b.ndim() && a.size() && b.size() && a.shape(-1) == b.shape(-1) &&
              std::equal(a.shape().begin(), a.shape().end() - 2, b.shape().begin()),
          "gemm: the shapes do not agree");
  mx::Shape shape = a.shape();
  shape.back() = b.shape(-2);
  int64_t count = a.size() / a.shape(-1) / a.shape(-2), each = int64_t(a.shape(-2)) * b.shape(-2);
  return lazy("ByteGemm", shape, {f32(a), f32(b)}, [=](Inputs& in, float* y) {
    parallel(count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; i++) gemm(in.matrix(0, i), in.matrix(1, i), y + i * each);
    });
  });
}

// An operation on rows of arrays of one shape: body(inputs, rows, width, y).
template <class Body>
mx::array by_rows(const char* name, Arrays inputs, Body body) {
  for (auto& input : inputs) {
    require(input.size() > 0 && input.ndim() > 0 && input.shape() == inputs[0].shape(), "the shapes do not agree");
    input = f32(input);
  }
  int64_t width = inputs[0].shape(-1), rows = inputs[0].size() / width;
  return lazy(name, inputs[0].shape(), inputs, [=](Inputs& in, float* y) { body(in, rows, width, y); });
}

int packed_width(const mx::array& words, int group, int bits) {
  require(words.ndim() == 2 && words.dtype() == mx::uint32 && (bits == 4 || bits == 8) && group > 0 &&
              group % LANES == 0 && words.shape(1) * (32 / bits) % group == 0,
          "unsupported layout");
  return words.shape(1) * (32 / bits);
}

mx::array dequantize_op(const mx::array& words, const mx::array& scales, const mx::array& biases, int group, int bits) {
  const int rows = words.shape(0), width = packed_width(words, group, bits);
  require(scales.shape() == mx::Shape{rows, width / group} && biases.shape() == scales.shape(),
          "dequantize: the shapes do not agree");
  auto body = [=, groups = scales.size()](Inputs& in, float* y) {
    auto packed = reinterpret_cast<const uint8_t*>(in.flat<uint32_t>(0));
    (bits == 4 ? dequantize<4> : dequantize<8>)(packed, in.flat(1), in.flat(2), groups, group, y);
  };
  return lazy("Dequantize", {rows, width}, {words, f32(scales), f32(biases)}, body);
}

mx::array group_gradients_op(const mx::array& words, const mx::array& dw, int group, int bits) {
  const int rows = words.shape(0), width = packed_width(words, group, bits);
  require(dw.shape() == mx::Shape{rows, width}, "group_gradients: the shapes do not agree");
  auto body = [=, groups = dw.size() / group](Inputs& in, float* y) {
    auto packed = reinterpret_cast<const uint8_t*>(in.flat<uint32_t>(0));
    (bits == 4 ? group_gradients<4> : group_gradients<8>)(packed, in.flat(1), groups, group, y);
  };
  return lazy("GroupGradients", {rows, width / group, 2}, {words, f32(dw)}, body);
}

void bind_training(nb::module_& m) {
  using A = const mx::array&;
  m.def("gemm", gemm_op);
  m.def("dequantize", dequantize_op);
  m.def("group_gradients", group_gradients_op);
  m.def("softmax", [](A x) {
    return by_rows("RowSoftmax", {x},
                   [](Inputs& in, auto rows, auto width, float* y) { softmax(in.flat(0), rows, width, y); });
  });
  m.def("softmax_gradient", [](A p, A dp) {
    return by_rows("SoftmaxGradient", {p, dp}, [](Inputs& in, auto rows, auto width, float* y) {
      softmax_gradient(in.flat(0), in.flat(1), rows, width, y);
    });
  });
  m.def("norm_gradient", [](A x, A dy, float eps) {
    return by_rows("NormGradient", {x, dy}, [=](Inputs& in, auto rows, auto width, float* y) {
      norm_gradient(in.flat(0), in.flat(1), rows, width, eps, y);
    });
  });
  m.def("gate_gradient", [](A gate, A x, A dy) {
    return by_rows("GateGradient", {gate, x, dy}, [](Inputs& in, auto rows, auto width, float* y) {
      gate_gradient(in.flat(0), in.flat(1), in.flat(2), rows, width, y);
    });
  });
}

}  // namespace

NB_MODULE(mlxspec_kernels, m) {
  m.attr("ISA") = ISA;
  m.attr("LANES") = LANES;
  m.attr("PANEL") = PANEL;
  nb::class_<Layout>(m, "Layout")
      .def("__init__", [](Layout* self, int outputs, int inputs, int bits, int group, int real) {
        bool quantized = (bits == 4 || bits == 8) && (group == 32 || group == 64) && inputs % group == 0;
        require(inputs > 0 && real >= 0 && real <= 2 && (bits ? quantized : inputs % 2 == 0),
                "unsupported layout");
        new (self) Layout{outputs, inputs, bits, group, Real(real)};
      });
  using Matrices = std::vector<HeldBlock::Matrix>;
  using Scales = std::vector<std::optional<HeldBlock::Scale>>;
  nb::class_<HeldBlock>(m, "Block")
      .def(nb::init<Matrices, Scales, HeldBlock::Rope, int, float, int>())
      .def_prop_ro("head_width", [](const HeldBlock& block) { return block.head_width; })
      .def_prop_ro("kv_heads", [](const HeldBlock& block) { return block.k.layout.outputs / block.head_width; });
  nb::class_<Stack>(m, "Stack")
      .def(nb::init<std::vector<HeldBlock>>())
      .def("__call__", &Stack::operator(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  m.def("empty_rows", empty_rows_op);
  m.def("keep_rows", keep_rows);
  m.def("top_k", top_k_op);
  m.def("logsumexp", logsumexp_op);
  m.def("use_threads", [](int threads) { Pool::shared().grow(threads); });
  m.def("busy_seconds", [] { return busy_seconds.load(); });
  bind_training(m);
  bind_hybrid(m);
  m.def("interleave", interleave_op);
  m.def("lookup", lookup_op);
  m.def("matmul", matmul_op);
  m.def("swiglu", swiglu_op);
  m.def("gumbel", gumbel_op, nb::arg("shape"), nb::arg("key"));
  m.def("argmax", argmax_op);
  m.def("rope", rope_op);
  m.def("rms_norm", rms_norm_op, nb::arg("x"), nb::arg("weight").none(), nb::arg("eps"));
  m.def("attention", attention_op, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
        nb::arg().none());
}
