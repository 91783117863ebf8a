// The kernels against plain loops in double precision, without MLX, so that they can be cross-compiled.
#include <cstdio>
#include <random>

#include "attention.h"
#include "experts.h"
#include "recurrent.h"

using namespace mlxspec;
using Vector = std::vector<float>;

std::mt19937 rng(0);
int wrong = 0;

void expect(double got, double wanted, double tolerance) { wrong += !(std::abs(got - wanted) <= tolerance); }

Vector random_floats(int count) {
  Vector values(count);
  for (float& value : values) value = std::normal_distribution<float>()(rng);
  return values;
}

void check_matmul(int bits, int group) {
  const int outputs = 77, inputs = 384, rows = 11;
  Layout layout{outputs, inputs, bits, group, Real::bfloat16};
  std::vector<uint32_t> records;
  Vector weights, x(rows * inputs), y(rows * outputs), alone(outputs);
  auto half = [](float value) { return std::bit_cast<uint32_t>(value) >> 16; };
  while (weights.size() < size_t(outputs * inputs)) {
    float scale = (int(rng() % 31) - 15) / 64.0f, bias = (int(rng() % 31) - 15) / 8.0f;
    if (!bits) weights.insert(weights.end(), {scale, bias});
    for (int word = 0; word < group * bits / 32; word++) {
      records.push_back(rng() % 4 ? rng() : ~0u);
      for (int shift = 0; shift < 32; shift += bits)
        weights.push_back((records.back() >> shift & ((1 << bits) - 1)) * scale + bias);
    }
    records.push_back(half(scale) | half(bias) << 16);
  }
  // Whole numbers with a peak of 127 in every group quantize exactly. Row 0 would overflow a careless sum.
  for (size_t i = 0; i < x.size(); i++) x[i] = i < inputs || i % 32 == 0 ? 127 : int(rng() % 255) - 127;
  std::vector<uint32_t> panels(ceil_div(outputs, PANEL) * PANEL * layout.record_words());
  interleave(records.data(), outputs, layout.record_words(), panels.data());
  matmul(layout, panels.data(), x.data(), rows, y.data());
  Vector routed(y.size());
  std::vector<RoutedRow> to_one_expert;
  for (int r = 0; r < rows; r++) to_one_expert.push_back({&layout, panels.data(), &x[r * inputs], &routed[r * outputs]});
  expert_matmul(to_one_expert);
  wrong += routed != y;
  for (int r = 0; r < rows; r++) {
    matmul(layout, panels.data(), &x[r * inputs], 1, alone.data());
    for (int n = 0; n < outputs; n++) {
      double total = 0;
      for (int k = 0; k < inputs; k++) total += double(x[r * inputs + k]) * weights[n * inputs + k];
      expect(y[r * outputs + n], total, 0.5);
      expect(y[r * outputs + n], alone[n], 0);
    }
  }
}

void check_attention() {
  const int rows = 7, keys = 29, width = 80;
  Vector q = random_floats(rows * width), k = random_floats(keys * width), v = random_floats(keys * width);
  Vector y(rows * width), alone(width);
  auto view = [](const float* data, int count) { return Heads{data, {1, 1, count, width}, {0, 0, width}}; };
  attention<float>(
      {view(q.data(), rows), view(k.data(), keys), view(v.data(), keys), 0.3f, true, {}, nullptr, y.data()});
  for (int r = 0; r < rows; r++) {
    int seen = keys - rows + r + 1;
    attention<float>(
        {view(&q[r * width], 1), view(k.data(), seen), view(v.data(), seen), 0.3f, false, {}, nullptr, alone.data()});
    std::vector<double> mixed(width);
    double total = 0;
    for (int j = 0; j < seen; j++) {
      double score = 0;
      for (int d = 0; d < width; d++) score += 0.3 * q[r * width + d] * k[j * width + d];
      total += std::exp(score);
      for (int d = 0; d < width; d++) mixed[d] += std::exp(score) * v[j * width + d];
    }
    for (int d = 0; d < width; d++) {
      expect(y[r * width + d], mixed[d] / total, 1e-4);
      expect(y[r * width + d], alone[d], 0);
    }
  }
}

void check_delta_rule() {
  const int rows = 4, size = 32;
  const std::vector<int> parents{-1, 0, 0, 1};
  Vector q = random_floats(rows * size), k = random_floats(rows * size), v = random_floats(rows * size);
  Vector a = random_floats(rows), b = random_floats(rows), first = random_floats(size * size), y(rows * size);
  for (float& value : k) value /= 6;
  const float a_log = -1, dt_bias = 0.5;
  auto view = [](const Vector& x) { return Heads{x.data(), {1, rows, 1, size}, {0, size, 0}}; };
  DeltaGates gates{a.data(), b.data(), &a_log, &dt_bias, false, {}, 1};
  DeltaRule{view(q), view(k), view(v), gates, parents, first.data(), y.data(), nullptr}();
  std::vector<std::vector<double>> states{{first.begin(), first.end()}};
  for (int t = 0; t < rows; t++) {
    std::vector<double> state = states[parents[t] + 1];
    for (double& value : state) value *= std::exp(-std::exp(a_log) * std::log1p(std::exp(a[t] + dt_bias)));
    for (int i = 0; i < size; i++) {
      double missing = v[t * size + i], read = 0, *own = &state[i * size];
      for (int j = 0; j < size; j++) missing -= own[j] * k[t * size + j];
      for (int j = 0; j < size; j++) own[j] += missing / (1 + std::exp(-b[t])) * k[t * size + j];
      for (int j = 0; j < size; j++) read += own[j] * q[t * size + j];
      expect(y[t * size + i], read, 1e-4);
    }
    states.push_back(state);
  }
}

void check_convolution() {
  const int channels = 37;
  Vector x = random_floats(2 * channels), w = random_floats(2 * channels), y(channels);
  const float* window[] = {&x[0], &x[channels]};
  convolve(window, w.data(), channels, 2, y.data());
  for (int c = 0; c < channels; c++) expect(y[c], x[c] * w[c] + x[channels + c] * w[channels + c], 1e-5);
}

void check_halves() {
  Half stored[LANES];
  for (float value : random_floats(100)) {
    store_narrowed(stored, splat(value));
    expect(widened(stored)[LANES - 1], value, std::max(std::abs(value), 1e-4f) / 2048);
  }
  store_narrowed(stored, splat(1 + 3 / 2048.0f));  // a tie goes to the even neighbour
  expect(stored[0], 0x3c02, 0);
}

void check_log() {
  for (float x : {1e-7f, 0.3f, 0.7071f, 0.999f, 0.9999999f, 1.0f, 1.5f, 16.6f})
    expect(mlxspec::log(splat(x))[0], std::log(double(x)), 4e-7 * std::abs(std::log(double(x))));
}

void check_rowwise() {
  const int width = 37;
  Vector x = random_floats(width), w = random_floats(width), normed(width), gated(width);
  rms_norm(x.data(), w.data(), 1, width, 0, normed.data());
  swiglu(x.data(), w.data(), width, gated.data());
  double squares = 0;
  for (float value : x) squares += value * value;
  for (int i = 0; i < width; i++) {
    expect(normed[i], x[i] * w[i] / std::sqrt(squares / width), 1e-5);
    expect(gated[i], x[i] * w[i] / (1 + std::exp(-double(x[i]))), 1e-5);
  }
}

int main() {
  Pool::shared().grow(3);
  for (int bits : {0, 4, 8})
    for (int group : {32, 64}) check_matmul(bits, group);
  check_attention();
  check_delta_rule();
  check_convolution();
  check_halves();
  check_log();
  check_rowwise();
  std::printf("%s: %d wrong\n", ISA, wrong);
}
