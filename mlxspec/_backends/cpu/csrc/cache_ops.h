// Primitives that write into KV caches in place.
#pragma once

#include "primitive.h"

namespace mlxspec {

// Its outputs take over the buffers of its inputs.
class InPlace : public mx::Primitive {
 public:
  InPlace() : Primitive(mx::default_stream(mx::Device::cpu)) {}
  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("mlxspec's kernels run on the CPU"); }

 protected:
  // Each output lists the inputs, and the other lists would make a cache look shared.
  static void drop_other_lists(const Arrays& inputs, Arrays& outputs) {
    for (auto& out : outputs)
      if (&out.inputs() != &inputs) out.inputs().clear();
  }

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
};

class KeepRows : public InPlace {
 public:
  KeepRows(std::vector<int> starts, std::vector<int> path) : starts_(std::move(starts)), path_(std::move(path)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    drop_other_lists(inputs, outputs);
    struct Target {
      char* first;  // the pass's first row, in the first head
      int64_t heads, head_bytes, row_bytes;
    };
    std::vector<Target> targets;
    for (size_t i = 0; i < inputs.size(); i++) {
      mx::array& out = outputs[i];
      take_over(inputs[i], out, starts_[i] + path_.back() + 1);
      const int64_t row_bytes = out.shape(3) * out.itemsize();
      targets.push_back({out.data<char>() + starts_[i] * row_bytes, out.shape(1), out.shape(2) * row_bytes, row_bytes});
    }
    dispatch(stream(), {}, [targets, path = path_](Inputs&) {
      for (const auto& [first, heads, head_bytes, row_bytes] : targets)
        for (char* head = first; head < first + heads * head_bytes; head += head_bytes)
          for (int64_t to = 0; to < int64_t(path.size()); to++)
            if (path[to] != to) std::memcpy(head + to * row_bytes, head + path[to] * row_bytes, row_bytes);
    });
  }

  const char* name() const override { return "KeepRows"; }

 private:
  std::vector<int> starts_, path_;
};

// Each buffer [1, heads, capacity, width] has a pass's rows from its start on. Those on `path` move to the front.
inline Arrays keep_rows(const Arrays& buffers, const std::vector<int>& starts, const std::vector<int>& path) {
  require(buffers.size() == starts.size() && !path.empty() && path[0] >= 0 &&
              std::adjacent_find(path.begin(), path.end(), std::greater_equal()) == path.end(),
          "keep_rows: the path must ascend");
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> types;
  for (size_t i = 0; const auto& buffer : buffers) {
    const int start = starts[i++];
    require(buffer.ndim() == 4 && buffer.shape(0) == 1 && start >= 0 && start + path.back() < buffer.shape(2) &&
                (buffer.dtype() == mx::float16 || buffer.dtype() == mx::float32),
            "keep_rows: a cache does not fit");
    shapes.push_back(buffer.shape()), types.push_back(buffer.dtype());
  }
  return mx::array::make_arrays(shapes, types, std::make_shared<KeepRows>(starts, path), buffers);
}

}  // namespace mlxspec
