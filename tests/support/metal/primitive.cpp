// A kernel's launch as a lazy MLX primitive, so that it works under mx.compile and mx.async_eval as it does on Metal.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <mutex>
#include <utility>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"
#include "scheduler.h"

namespace mx = mlx::core;
namespace nb = nanobind;
using Arrays = std::vector<mx::array>;
using Size = std::array<uint, 3>;

namespace {

std::mutex device_lock;
std::vector<std::string> overruns;

// A copy of a buffer between two margins. Metal would read or write past a buffer's ends in silence.
// The filling is a NaN in every float type, so a read of a margin spoils the result.
class PaddedBuffer {
 public:
  PaddedBuffer(const char* source, size_t size) : bytes_(size + 2 * MARGIN, FILLING) {
    if (size) std::memcpy(data(), source, size);
  }

  char* data() { return bytes_.data() + MARGIN; }

  bool margins_are_intact() const {
    static const std::string untouched(MARGIN, FILLING);
    return bytes_.starts_with(untouched) && bytes_.ends_with(untouched);
  }

 private:
  static constexpr size_t MARGIN = 4096;
  static constexpr char FILLING = char(0xff);
  std::string bytes_;
};

struct Launch {
  std::string name;
  stand_in::Entry entry;
  Size grid;
  Size threadgroup;

  // The last of `sources` are the outputs' initial values, and their results go to `destinations`.
  void run(const std::vector<std::span<const char>>& sources, const std::vector<std::span<char>>& destinations) const {
    std::vector<PaddedBuffer> buffers;
    for (auto source : sources) buffers.emplace_back(source.data(), source.size());
    std::vector<void*> pointers;
    for (auto& buffer : buffers) pointers.push_back(buffer.data());

    const std::lock_guard lock(device_lock);
    const uint3 size = {threadgroup[0], threadgroup[1], threadgroup[2]};
    stand_in::dispatch_threads(entry, pointers.data(), {grid[0], grid[1], grid[2]}, size);

    auto output = buffers.end() - destinations.size();
    for (auto destination : destinations) {
      if (!output->margins_are_intact()) overruns.push_back(name);
      std::copy_n(output->data(), destination.size(), destination.data());
      ++output;
    }
  }
};

class CustomKernel : public mx::Primitive {
 public:
  explicit CustomKernel(Launch launch) : Primitive(mx::to_stream({})), launch_(std::move(launch)) {}

  const char* name() const override { return "CustomKernel"; }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    std::vector<std::span<const char>> sources;
    for (const auto& input : inputs) sources.emplace_back(input.data<char>(), input.nbytes());
    std::vector<std::span<char>> destinations;
    for (auto& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      destinations.emplace_back(output.data<char>(), output.nbytes());
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [launch = launch_, sources, destinations] { launch.run(sources, destinations); });
  }

  void eval_gpu(const Arrays&, Arrays&) override { throw std::logic_error("The stand-in runs on the CPU."); }

 private:
  Launch launch_;
};

Arrays launch(std::string name, uintptr_t entry, Size grid, Size threadgroup, Arrays inputs, const Arrays& initial) {
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const auto& output : initial) {
    shapes.push_back(output.shape());
    dtypes.push_back(output.dtype());
    inputs.push_back(output);
  }
  auto primitive = std::make_shared<CustomKernel>(Launch{name, stand_in::Entry(entry), grid, threadgroup});
  return mx::array::make_arrays(shapes, dtypes, primitive, inputs);
}

std::vector<std::string> take_overruns() {
  const std::lock_guard lock(device_lock);
  return std::exchange(overruns, {});
}

}  // namespace

NB_MODULE(metal_primitive, module) {
  module.attr("MAX_THREADS") = stand_in::MAX_THREADS;
  module.def("launch", &launch, "The outputs of a kernel, given its row-contiguous inputs and initial outputs.");
  module.def("take_overruns", &take_overruns, "The kernels that wrote outside an output since the last call.");
}
