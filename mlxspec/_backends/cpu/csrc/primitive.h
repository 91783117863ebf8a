// What it takes to make a kernel an MLX primitive.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "training.h"

namespace mlxspec {

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;

// The evaluated inputs of a kernel. One whose strides do not suit it is copied first.
class Inputs {
 public:
  explicit Inputs(const Arrays& arrays) : arrays_(arrays) {}

  template <class T = float>
  const T* flat(size_t index) {
    if (index >= arrays_.size()) return nullptr;
    const mx::array& a = arrays_[index];
    if (a.flags().row_contiguous || a.size() == 1) return a.data<T>();
    T* copy = reinterpret_cast<T*>(copies_.emplace_back(a.nbytes()).data());
    const int64_t width = a.shape(-1), step = a.strides(-1);
    for (size_t row = 0; row < a.size() / width; row++) {
      const T* from = a.data<T>();
      for (int64_t axis = int(a.ndim()) - 2, rest = row; axis >= 0; rest /= a.shape(axis--))
        from += rest % a.shape(axis) * a.strides(axis);
      for (int64_t i = 0; i < width; i++) copy[row * width + i] = from[i * step];
    }
    return copy;
  }

  template <class T = float>
  HeadsOf<T> heads(size_t index) {
    const mx::array& a = arrays_[index];
    int64_t batch = a.shape(0), heads = a.shape(1), rows = a.shape(2), width = a.shape(3);
    if (a.strides(3) == 1 || width == 1)
      return {a.data<T>(), {batch, heads, rows, width}, {a.strides(0), a.strides(1), a.strides(2)}};
    return {flat<T>(index), {batch, heads, rows, width}, {heads * rows * width, rows * width, width}};
  }

  // One of the matrices in the last two axes, with whatever strides it has.
  Matrix matrix(size_t index, int64_t number) const {
    const mx::array& a = arrays_[index];
    const float* data = a.data<float>();
    for (int axis = int(a.ndim()) - 3; axis >= 0; number /= a.shape(axis--))
      data += number % a.shape(axis) * a.strides(axis);
    return {data, a.shape(-2), a.shape(-1), a.strides(-2), a.strides(-1)};
  }

 private:
  const Arrays& arrays_;
  std::vector<std::vector<char>> copies_;
};

inline void allocate(mx::array& out) {
  constexpr size_t LINE = 64;  // MLX's buffers are not aligned to cache lines
  constexpr size_t HUGE_PAGE = 2 << 20;
  auto data = mx::allocator::malloc(out.nbytes() + LINE);
  const auto start = reinterpret_cast<uintptr_t>(data.buffer().raw_ptr());
  // Weights and caches are streamed for every token. Huge pages spare them most TLB misses and page faults.
  if (uintptr_t page = sysconf(_SC_PAGESIZE); out.nbytes() >= HUGE_PAGE)
    madvise(reinterpret_cast<void*>(start / page * page), out.nbytes(), MADV_HUGEPAGE);
  int64_t skip = -start % LINE;
  out.set_data(std::move(data), out.size(), out.strides(), {true, true, out.size() <= 1}, skip);
}

inline std::atomic<double> busy_seconds;  // that all kernels have run for

// Queues body(the inputs) on the stream's thread. MLX keeps their buffers until it has run.
template <class Body>
void dispatch(mx::Stream stream, const Arrays& inputs, Body body) {
  Arrays held;
  for (const auto& input : inputs) held.push_back(mx::array::unsafe_weak_copy(input));
  mx::cpu::get_command_encoder(stream).dispatch([body = std::move(body), held = std::move(held)] {
    auto started = std::chrono::steady_clock::now();
    Inputs in(held);
    body(in);
    busy_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  });
}

template <class Body>
class Kernel : public mx::UnaryPrimitive {
 public:
  Kernel(const char* name, Body body) : UnaryPrimitive(mx::default_stream(mx::Device::cpu)), name_(name), body_(body) {}

  void eval_cpu(const Arrays& inputs, mx::array& out) override {
    allocate(out);
    if (out.size()) dispatch(stream(), inputs, [body = body_, y = out.data<float>()](Inputs& in) { body(in, y); });
  }

  void eval_gpu(const Arrays&, mx::array&) override { throw std::runtime_error("mlxspec's kernels run on the CPU"); }
  const char* name() const override { return name_; }

 private:
  const char* name_;
  Body body_;
};

template <class Body>
mx::array lazy(const char* name, mx::Shape shape, Arrays inputs, Body body, mx::Dtype dtype = mx::float32) {
  return mx::array(std::move(shape), dtype, std::make_shared<Kernel<Body>>(name, body), std::move(inputs));
}

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline void require_fit(const mx::array& panels, const Layout& layout) {
  require(panels.dtype() == mx::uint32 &&
              int64_t(panels.size()) == ceil_div(layout.outputs, PANEL) * PANEL * layout.record_words(),
          "the weights do not fit their layout");
}

inline mx::array f32(const mx::array& x) { return mx::astype(x, mx::float32); }

// Calls f with a value of the type that a cache of this type holds.
template <class F>
void with_element(mx::Dtype cache, F f) {
  cache == mx::float16 ? f(Half{}) : f(float{});
}

}  // namespace mlxspec
