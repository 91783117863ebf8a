// A decoder block as two primitives. The first writes into the caches; a prompt's last layer needs no more.
#pragma once

#include <optional>
#include <tuple>

#include "block.h"
#include "primitive.h"

namespace mlxspec {

struct BlockWeights : DecoderBlock {
  Arrays arrays;  // that its pointers point into
};

struct Pass {
  std::shared_ptr<const BlockWeights> block;
  int64_t rows = 0;
  std::vector<Span<void>> spans;

  template <class T>
  std::vector<Span<T>> typed() const {
    std::vector<Span<T>> all;
    for (const auto& s : spans) all.push_back({s.offset, s.rows, s.capacity, (T*)s.keys, (T*)s.values});
    return all;
  }
};

// From x and each sequence's keys and values, to the queries and the same caches with the new rows.
class Project : public mx::Primitive {
 public:
  explicit Project(Pass pass) : Primitive(mx::default_stream(mx::Device::cpu)), pass_(std::move(pass)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    // Each output lists the inputs, and the other lists would make a cache look shared.
    for (auto& out : outputs)
      if (&out.inputs() != &inputs) out.inputs().clear();
    Pass pass = pass_;
    allocate(outputs[0]);
    for (size_t i = 1; i < inputs.size(); i++) {
      auto& span = pass.spans[(i - 1) / 2];
      take_over(inputs[i], outputs[i], span.offset);
      (i % 2 ? span.keys : span.values) = outputs[i].data<void>();
    }
    auto body = [pass, cache = outputs[1].dtype(), queries = outputs[0].data<float>()](Inputs& in) {
      with_element(cache, [&]<class T>(T) { pass.block->project(in.flat(0), pass.rows, pass.typed<T>(), queries); });
    };
    dispatch(stream(), {inputs[0]}, std::move(body));
  }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("mlxspec's kernels run on the CPU"); }
  const char* name() const override { return "BlockProject"; }

 private:
  // Gives `out` the buffer of `in` if nothing else uses it, or else a copy of its filled rows.
  void take_over(const mx::array& in, mx::array& out, int64_t filled) {
    if (in.shape() == out.shape() && in.flags().row_contiguous) {
      if (!in.is_donatable()) mx::synchronize(stream());  // the pass before holds it until that has run
      if (in.is_donatable()) return out.copy_shared_buffer(in);
    }
    allocate(out);
    if (filled == 0) return;
    dispatch(stream(), {in}, [filled, cache = in.dtype(), to = out.data<void>(), stride = out.strides(1)](Inputs& in) {
      with_element(cache, [&]<class T>(T) {
        HeadsOf<T> from = in.heads<T>(0);
        for (int64_t h = 0, width = from.shape[3]; h < from.shape[1]; h++)
          for (int64_t t = 0; t < filled; t++) std::copy_n(from.row(0, h, t), width, (T*)to + h * stride + t * width);
      });
    });
  }

  Pass pass_;
};

class BlockOp {
 public:
  using Matrix = std::tuple<Layout, mx::array, std::optional<mx::array>>;  // with its panels and its bias
  using Scale = std::tuple<mx::array, float>;                              // a norm's weight and epsilon
  using Part = std::tuple<mx::array, mx::array, int, int, int>;            // keys, values, offset, rows, capacity

  // In the order of DecoderBlock's members. The last two norms may be left out.
  BlockOp(std::vector<Matrix> matrices, std::vector<Scale> norms, mx::array periods, bool adjacent, float turn,
          int head_width, float scale) {
    require(matrices.size() == 7 && (norms.size() == 2 || norms.size() == 4), "block: parts are missing");
    auto block = std::make_shared<BlockWeights>();
    auto hold = [&](const mx::array& a) {
      mx::array& held = block->arrays.emplace_back(a.dtype() == mx::uint32 ? a : mx::contiguous(f32(a)));
      held.eval();
      return held.data<float>();
    };
    auto& b = *block;
    for (auto matrix = matrices.begin(); Linear* to : {&b.q, &b.k, &b.v, &b.o, &b.gate, &b.up, &b.down}) {
      auto& [layout, panels, bias] = *matrix++;
      require_fit(panels, layout);
      *to = {layout, reinterpret_cast<const uint32_t*>(hold(panels)), bias ? hold(*bias) : nullptr};
    }
    Norm* to[] = {&b.before_attention, &b.before_mlp, &b.q_norm, &b.k_norm};
    for (size_t i = 0; i < norms.size(); i++) {
      auto& [weight, eps] = norms[i];
      require(int64_t(weight.size()) == (i < 2 ? b.q.layout.inputs : head_width), "block: a norm does not fit");
      *to[i] = {hold(weight), int64_t(weight.size()), eps};
    }
    b.periods = hold(periods), b.turn = {int64_t(periods.size()), adjacent, turn};
    b.head_width = head_width, b.scale = scale;
    const int64_t width = b.q.layout.inputs, wide = b.q.layout.outputs, narrow = b.k.layout.outputs;
    auto is = [](const Linear& m, int64_t outputs, int64_t inputs) {
      return m.layout.outputs == outputs && m.layout.inputs == inputs;
    };
    require(head_width % LANES == 0 && 2 * b.turn.pairs <= head_width && narrow % head_width == 0 &&
                wide % narrow == 0 && is(b.k, narrow, width) && is(b.v, narrow, width) && is(b.o, width, wide) &&
                is(b.gate, b.down.layout.inputs, width) && is(b.up, b.down.layout.inputs, width) &&
                b.down.layout.outputs == width,
            "block: the shapes do not agree");
    block_ = block;
  }

  // Returns the block's output, then each part's keys and values. Their rows past the new ones are undefined.
  Arrays operator()(const mx::array& x, const std::vector<Part>& parts) const {
    require(!parts.empty(), "block: there are no rows");
    const int width = block_->head_width, heads = block_->k.layout.outputs / width;
    const mx::Dtype cache = std::get<0>(parts[0]).dtype();
    Pass pass{block_};
    Arrays inputs{f32(x)};
    std::vector<mx::Shape> shapes(1);
    for (const auto& [keys, values, offset, rows, capacity] : parts) {
      require(offset >= 0 && rows > 0 && offset + rows <= capacity, "block: the rows do not fit the cache");
      for (const auto& buffer : {keys, values}) {
        require(buffer.ndim() == 4 && buffer.shape() == mx::Shape{1, heads, buffer.shape(2), width} &&
                    buffer.shape(2) >= offset && buffer.dtype() == cache &&
                    (cache == mx::float16 || cache == mx::float32),
                "block: a cache does not fit");
        inputs.push_back(buffer), shapes.push_back({1, heads, capacity, width});
      }
      pass.spans.push_back({offset, rows, capacity}), pass.rows += rows;
    }
    require(int64_t(x.size()) == pass.rows * block_->q.layout.inputs, "block: the input does not fit");
    shapes[0] = {int(pass.rows * block_->q.layout.outputs)};
    std::vector<mx::Dtype> types(shapes.size(), cache);
    types[0] = mx::float32;
    Arrays results = mx::array::make_arrays(shapes, types, std::make_shared<Project>(pass), inputs);

    Arrays later = results;
    later.push_back(inputs[0]);
    results[0] = lazy("BlockFinish", x.shape(), std::move(later), [pass, cache](Inputs& in, float* y) {
      with_element(cache, [&]<class T>(T) {
        auto spans = pass.typed<T>();
        size_t at = 1;
        for (auto& span : spans) span.keys = (T*)in.flat<T>(at++), span.values = (T*)in.flat<T>(at++);
        pass.block->finish(in.flat(at), pass.rows, spans, in.flat(0), y);
      });
    });
    return results;
  }

 private:
  std::shared_ptr<const BlockWeights> block_;
};

}  // namespace mlxspec
