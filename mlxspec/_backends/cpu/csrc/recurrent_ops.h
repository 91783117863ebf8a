// The kernels for linear attention as MLX primitives.
#pragma once

#include <functional>

#include "primitive.h"
#include "recurrent.h"

namespace mlxspec {

using Parents = std::vector<int>;

// It gives an output for each row, and then the new state if it has a second output.
class Recurrence : public mx::Primitive {
 public:
  using Body = std::function<void(Inputs&, const Parents&, float* y, float* new_state)>;

  Recurrence(const char* name, Parents parents, Body body)
      : Primitive(mx::default_stream(mx::Device::cpu)),
        name_(name),
        parents_(std::move(parents)),
        body_(std::move(body)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (auto& out : outputs) allocate(out);
    float *y = outputs[0].data<float>(), *state = outputs.size() > 1 ? outputs[1].data<float>() : nullptr;
    dispatch(stream(), inputs,
             [body = body_, parents = parents_, y, state](Inputs& in) { body(in, parents, y, state); });
  }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("mlxspec's kernels run on the CPU"); }
  const char* name() const override { return name_; }

 private:
  const char* name_;
  Parents parents_;
  Body body_;
};

// The last input is the state, and the second axis of `shape` is the rows. Without `tree` they are a chain, and the
// new state is returned too.
inline Arrays recurrence(const char* name, const mx::Shape& shape, Arrays inputs, const std::optional<Parents>& tree,
                         Recurrence::Body body) {
  const int rows = shape[1];
  require(!tree || int(tree->size()) == rows, "the tree does not fit the rows");
  Parents parents(rows);
  for (int row = 0; row < rows; row++) {
    parents[row] = tree ? (*tree)[row] : row - 1;
    require(parents[row] >= -1 && parents[row] < row, "a parent must come before its children");
  }
  for (auto& input : inputs) input = f32(input);
  std::vector<mx::Shape> shapes{shape};
  if (!tree) shapes.push_back(inputs.back().shape());
  return mx::array::make_arrays(shapes, std::vector(shapes.size(), mx::float32),
                                std::make_shared<Recurrence>(name, std::move(parents), std::move(body)), inputs);
}

// Checks a, b, A_log, dt_bias and the state, which are the last five inputs. Returns whether each channel has a gate.
inline bool check_gates(const Arrays& inputs, int batch, int rows, int key_heads) {
  auto last = std::span(inputs).last(5);
  const mx::array &a = last[0], &b = last[1], &a_log = last[2], &dt_bias = last[3], &state = last[4];
  require(state.ndim() == 4 && state.size() > 0 && state.shape(0) == batch, "gated_delta: the state does not fit");
  const int heads = state.shape(1);
  const bool per_channel = a.ndim() == 4;
  const size_t gate_width = per_channel ? state.shape(3) : 1;
  require(rows > 0 && key_heads > 0 && heads % key_heads == 0 && state.shape(2) % LANES == 0 &&
              state.shape(3) % LANES == 0 && b.shape() == mx::Shape{batch, rows, heads} &&
              a.size() == b.size() * gate_width && int(a_log.size()) == heads && dt_bias.size() == heads * gate_width,
          "gated_delta: the gates do not fit");
  return per_channel;
}

// The inputs are q, k, v, a, b, A_log, dt_bias and the state.
inline Arrays gated_delta_op(const Arrays& inputs, std::optional<float> lower_bound, float max_strength,
                             const std::optional<Parents>& tree) {
  require(inputs.size() == 8 && inputs[0].ndim() == 4, "gated_delta: inputs are missing");
  const mx::array &q = inputs[0], &k = inputs[1], &v = inputs[2], &state = inputs[7];
  const bool per_channel = check_gates(inputs, q.shape(0), q.shape(1), q.shape(2));
  require(q.shape() == k.shape() && q.shape(3) == state.shape(3) &&
              v.shape() == mx::Shape{q.shape(0), q.shape(1), state.shape(1), state.shape(2)},
          "gated_delta: the shapes do not agree");
  return recurrence(
      "GatedDelta", v.shape(), inputs, tree, [=](Inputs& in, const Parents& parents, float* y, float* next) {
        DeltaGates gates{in.flat(3), in.flat(4), in.flat(5), in.flat(6), per_channel, lower_bound, max_strength};
        DeltaRule{in.heads(0), in.heads(1), in.heads(2), gates, parents, in.flat(7), y, next}();
      });
}

// The delta rule with the norms around it. The inputs are qkv, z, the output norm's weight, a, b, A_log, dt_bias and
// the state.
inline Arrays normed_delta_op(const Arrays& inputs, int key_heads, float eps, const std::optional<Parents>& tree) {
  require(inputs.size() == 8 && inputs[0].ndim() == 3, "normed_delta: inputs are missing");
  const mx::array &qkv = inputs[0], &z = inputs[1], &state = inputs[7];
  const int batch = qkv.shape(0), rows = qkv.shape(1);
  const bool per_channel = check_gates(inputs, batch, rows, key_heads);
  const int heads = state.shape(1), height = state.shape(2), width = state.shape(3);
  require(qkv.shape(2) == 2 * key_heads * width + heads * height &&
              z.shape() == mx::Shape{batch, rows, heads * height} && int(inputs[2].size()) == height,
          "normed_delta: the shapes do not agree");
  return recurrence(
      "NormedDelta", z.shape(), inputs, tree, [=](Inputs& in, const Parents& parents, float* y, float* next) {
        const int64_t keys = key_heads * width, channels = 2 * keys + heads * height, count = batch * rows;
        const float* mixed = in.flat(0);
        std::vector<float> q(count * keys), k(count * keys);
        for (int64_t row = 0; row < count; row++) {
          l2_normalize(mixed + row * channels, key_heads, width, 1 / std::sqrt(float(width)), &q[row * keys]);
          l2_normalize(mixed + row * channels + keys, key_heads, width, 1, &k[row * keys]);
        }
        auto by_key = [&](const float* x) {
          return Heads{x, {batch, rows, key_heads, width}, {rows * keys, keys, width}};
        };
        Heads v{mixed + 2 * keys, {batch, rows, heads, height}, {rows * channels, channels, height}};
        DeltaGates gates{in.flat(3), in.flat(4), in.flat(5), in.flat(6), per_channel, std::nullopt, 1};
        DeltaRule{by_key(q.data()), by_key(k.data()), v, gates, parents, in.flat(7), y, next}();
        rms_norm(y, in.flat(2), count * heads, height, eps, y);
        swiglu(in.flat(1), y, count * heads * height, y);
      });
}

inline void check_convolution(const mx::array& x, const mx::array& weight) {
  require(x.ndim() == 3 && x.size() > 0 && weight.ndim() == 2 && weight.size() > 0 && weight.shape(1) == x.shape(2),
          "convolve: the weight does not fit the input");
}

// A convolution with no padding, of each channel alone.
inline mx::array convolve_op(const mx::array& x, const mx::array& weight) {
  check_convolution(x, weight);
  const int batch = x.shape(0), length = x.shape(1), channels = x.shape(2), taps = weight.shape(0);
  require(taps <= length, "convolve: the input is too short");
  return lazy("Convolve", {batch, length - taps + 1, channels}, {f32(x), f32(weight)}, [=](Inputs& in, float* y) {
    const float* from = in.flat(0);
    std::vector<const float*> windows;
    for (int64_t b = 0; b < batch; b++)
      for (int64_t row = 0; row + taps <= length; row++)
        for (int64_t tap = 0; tap < taps; tap++) windows.push_back(from + (b * length + row + tap) * channels);
    convolve(windows, in.flat(1), channels, taps, y);
  });
}

// SiLU of each row's convolution with its ancestors. The state is the rows that came before, one fewer than the taps.
inline Arrays short_convolution_op(const mx::array& x, const mx::array& weight, const mx::array& state,
                                   const std::optional<Parents>& tree) {
  check_convolution(x, weight);
  const int batch = x.shape(0), rows = x.shape(1), channels = x.shape(2), kept = weight.shape(0) - 1;
  require(state.shape() == mx::Shape{batch, kept, channels}, "convolve: the state does not fit");
  auto body = [=](Inputs& in, const Parents& parents, float* y, float* next) {
    const float *fresh = in.flat(0), *past = in.flat(2);
    std::vector<const float*> windows;
    for (int64_t b = 0; b < batch; b++) {
      for (int row = 0; row < rows; row++) {
        windows.resize(windows.size() + kept + 1);
        for (int back = 0, at = row; back <= kept; back++, at = at < 0 ? at - 1 : parents[at])
          windows.rbegin()[back] =
              at < 0 ? past + (b * kept + kept + at) * channels : fresh + (b * rows + at) * channels;
      }
      if (next)
        for (const float* row : std::span(windows).last(kept)) next = std::copy_n(row, channels, next);
    }
    convolve(windows, in.flat(1), channels, kept + 1, y);
    map_floats(y, int64_t(batch) * rows * channels, y, silu);
  };
  return recurrence("ShortConvolution", x.shape(), {x, weight, state}, tree, body);
}

inline mx::array map_op(const char* name, const mx::array& x, Floats (*f)(Floats)) {
  return lazy(name, x.shape(), {f32(x)},
              [f, size = x.size()](Inputs& in, float* y) { map_floats(in.flat(0), size, y, f); });
}

}  // namespace mlxspec
