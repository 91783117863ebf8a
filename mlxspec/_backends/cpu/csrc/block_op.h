// A run of decoder blocks as two primitives. The first ends when the last cache is written: a prompt needs no more.
#pragma once

#include <optional>
#include <tuple>

#include "block.h"
#include "cache_ops.h"

namespace mlxspec {

// A block, and the arrays that its pointers point into.
struct HeldBlock : DecoderBlock {
  using Matrix = std::tuple<Layout, mx::array, std::optional<mx::array>>;  // with its panels and its bias
  using Scale = std::tuple<mx::array, float>;                              // a norm's weight and epsilon
  using Rope = std::tuple<mx::array, bool, float>;                         // the periods, and the rest of a Rotation

  // In the order of DecoderBlock's members. Only the norm before the MLP is needed.
  HeldBlock(std::vector<Matrix> matrices, std::vector<std::optional<Scale>> norms, Rope rope, int width_of_head,
            float score_scale, int window_size)
      : DecoderBlock{} {
    require(matrices.size() == 7 && norms.size() == 4 && norms[1] && window_size >= 0, "block: parts are missing");
    auto& [rope_periods, adjacent, rope_scale] = rope;
    turn = {int64_t(rope_periods.size()), adjacent, rope_scale};
    periods = turn.pairs ? hold(rope_periods) : nullptr;
    head_width = width_of_head, scale = score_scale, window = window_size;
    for (auto matrix = matrices.begin(); Linear* to : {&q, &k, &v, &o, &gate, &up, &down}) {
      auto& [layout, panels, bias] = *matrix++;
      require_fit(panels, layout);
      *to = {layout, reinterpret_cast<const uint32_t*>(hold(panels)), bias ? hold(*bias) : nullptr};
    }
    const int64_t inputs = q.layout.inputs, wide = q.layout.outputs, narrow = k.layout.outputs;
    Norm* to[] = {&before_attention, &before_mlp, &q_norm, &k_norm};
    for (size_t i = 0; i < norms.size(); i++) {
      if (!norms[i]) continue;
      auto& [weight, eps] = *norms[i];
      require(int64_t(weight.size()) == (i < 2 ? width() : head_width), "block: a norm does not fit");
      *to[i] = {hold(weight), int64_t(weight.size()), eps};
    }
    auto is = [](const Linear& m, int64_t outputs, int64_t inputs) {
      return m.layout.outputs == outputs && m.layout.inputs == inputs;
    };
    const int64_t inner = gate.layout.outputs;
    require(head_width % LANES == 0 && 2 * turn.pairs <= head_width && narrow % head_width == 0 && wide % narrow == 0 &&
                (!norms[0] || inputs == width()) && is(k, narrow, inputs) && is(v, narrow, inputs) &&
                is(o, width(), wide) && is(gate, inner, width()) && is(up, inner, width()) && is(down, width(), inner),
            "block: the shapes do not agree");
  }

 private:
  const float* hold(const mx::array& a) {
    mx::array& held = arrays_.emplace_back(a.dtype() == mx::uint32 ? a : mx::contiguous(f32(a)));
    held.eval();
    return held.data<float>();
  }

  Arrays arrays_;
};

using Blocks = std::shared_ptr<const std::vector<HeldBlock>>;

struct Pass {
  Blocks blocks;
  int64_t rows = 0;
  std::vector<Rows> sequences;
  std::vector<Span<void>> spans;  // for each block, one for each sequence

  template <class T>
  std::vector<Span<T>> of_block(size_t block) const {
    std::vector<Span<T>> own;
    for (const auto& s : std::span(spans).subspan(block * sequences.size(), sequences.size()))
      own.push_back({s.filled, s.capacity, static_cast<T*>(s.keys), static_cast<T*>(s.values)});
    return own;
  }

  int64_t size() const { return rows * blocks->front().width(); }

  // Leaves the last block's input in `state`, and its queries after that. `normed` may be null.
  template <class T>
  void begin(const float* x, const float* normed, float* state) const {
    std::copy_n(x, size(), state);
    Angles angles;
    for (size_t at = 0; at < blocks->size(); at++) {
      const HeldBlock& block = (*blocks)[at];
      auto own = of_block<T>(at);
      block.project(at == 0 && normed ? normed : state, rows, sequences, own.data(), angles, state + size());
      if (at + 1 < blocks->size()) block.finish(state, rows, sequences, own.data(), state + size());
    }
  }
};

// From x, the caches' keys and values and perhaps `normed`, to what `Pass::begin` leaves and the longer caches.
class Begin : public InPlace {
 public:
  explicit Begin(Pass pass) : pass_(std::move(pass)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    drop_other_lists(inputs, outputs);
    Pass pass = pass_;
    allocate(outputs[0]);
    for (size_t i = 1; i < outputs.size(); i++) {
      auto& span = pass.spans[(i - 1) / 2];
      take_over(inputs[i], outputs[i], span.filled);
      (i % 2 ? span.keys : span.values) = outputs[i].data<void>();
    }
    Arrays states{inputs[0]};
    if (inputs.size() > outputs.size()) states.push_back(inputs.back());
    dispatch(stream(), states, [pass, cache = outputs[1].dtype(), state = outputs[0].data<float>()](Inputs& in) {
      with_element(cache, [&]<class T>(T) { pass.begin<T>(in.flat(0), in.flat(1), state); });
    });
  }

  const char* name() const override { return "BlocksBegin"; }

 private:
  Pass pass_;
};

class Stack {
 public:
  using Sequence = std::tuple<int, int, std::vector<int>>;  // as in Rows
  using Part = std::tuple<mx::array, mx::array, int, int>;  // keys, values, filled rows, the capacity wanted

  explicit Stack(std::vector<HeldBlock> blocks) : blocks_(std::make_shared<std::vector<HeldBlock>>(std::move(blocks))) {
    auto sizes = [](const HeldBlock& b) {
      return std::tuple(b.width(), b.q.layout.outputs, b.k.layout.outputs, b.head_width);
    };
    require(!blocks_->empty(), "stack: there are no blocks");
    for (const auto& block : std::span(*blocks_).subspan(1))
      require(sizes(block) == sizes(blocks_->front()) && block.before_attention.weight, "stack: the blocks differ");
  }

  // A first block that has no norm before its attention is given that input as `normed`. `parts` has, for each block,
  // one for each sequence. Returns the last block's output, then each part's keys and values, whose rows past the
  // new ones are undefined.
  Arrays operator()(const mx::array& x, const std::optional<mx::array>& normed, const std::vector<Sequence>& sequences,
                    const std::vector<Part>& parts) const {
    const size_t each = sequences.size();
    require(each > 0 && parts.size() == each * blocks_->size(), "stack: the caches do not fit the blocks");
    const HeldBlock& block = blocks_->front();
    const int width = block.head_width, heads = block.k.layout.outputs / width;
    const mx::Dtype cache = std::get<0>(parts[0]).dtype();
    Pass pass{blocks_};
    for (const auto& [offset, count, parents] : sequences) {
      require(count > 0 && (parents.empty() || int(parents.size()) >= count), "stack: a tree does not fit its rows");
      for (int node = 0; int parent : parents) require(parent < node++, "stack: a node comes before its parent");
      pass.sequences.push_back({offset, count, parents});
      pass.rows += count;
    }
    Arrays inputs{f32(x)};
    std::vector<mx::Shape> shapes(1);
    for (const auto& [keys, values, filled, capacity] : parts) {
      const Rows& rows = pass.sequences[pass.spans.size() % each];
      require(rows.earlier() <= filled && filled <= rows.offset && filled + rows.count <= capacity,
              "stack: the rows do not fit the cache");
      for (const auto& buffer : {keys, values}) {
        require(buffer.ndim() == 4 && buffer.shape() == mx::Shape{1, heads, buffer.shape(2), width} &&
                    buffer.shape(2) >= filled && buffer.dtype() == cache &&
                    (cache == mx::float16 || cache == mx::float32),
                "stack: a cache does not fit");
        inputs.push_back(buffer), shapes.push_back({1, heads, capacity, width});
      }
      pass.spans.push_back({filled, capacity});
    }
    require(int64_t(x.size()) == pass.size() && normed.has_value() == !block.before_attention.weight &&
                (!normed || int64_t(normed->size()) == pass.rows * block.q.layout.inputs),
            "stack: the input does not fit");
    if (normed) inputs.push_back(f32(*normed));
    shapes[0] = {int(pass.rows), int(block.width() + block.q.layout.outputs)};
    std::vector<mx::Dtype> types(shapes.size(), cache);
    types[0] = mx::float32;
    Arrays results = mx::array::make_arrays(shapes, types, std::make_shared<Begin>(pass), inputs);

    Arrays last(results.end() - 2 * each, results.end());
    last.push_back(results[0]);
    results[0] = lazy("BlocksEnd", x.shape(), std::move(last), [pass, cache](Inputs& in, float* y) {
      with_element(cache, [&]<class T>(T) {
        auto spans = pass.of_block<T>(pass.blocks->size() - 1);
        size_t at = 0;
        for (auto& span : spans) span.keys = (T*)in.flat<T>(at++), span.values = (T*)in.flat<T>(at++);
        std::copy_n(in.flat(at), pass.size(), y);
        pass.blocks->back().finish(y, pass.rows, pass.sequences, spans.data(), in.flat(at) + pass.size());
      });
    });
    return results;
  }

 private:
  Blocks blocks_;
};

}  // namespace mlxspec
