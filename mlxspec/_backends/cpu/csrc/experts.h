// Each row times the matrix of its own expert. Rows are grouped by expert, so that a chosen matrix is read once.
#pragma once

#include <optional>
#include <span>

#include "matmul.h"
#include "rowwise.h"

namespace mlxspec {

struct RoutedRow {
  const Layout* layout;
  const uint32_t* w;
  const float* x;
  float* y;
};

// The panels of one matrix, or of several of one layout, one after another.
struct Matrices {
  Layout layout;
  const uint32_t* w;

  int64_t words_each() const { return ceil_div(layout.outputs, PANEL) * PANEL * layout.record_words(); }
  RoutedRow route(int64_t expert, const float* x, float* y) const { return {&layout, w + expert * words_each(), x, y}; }
};

// Some panels of the matrix that all of these rows have.
inline void multiply_panels(std::span<const RoutedRow> rows, int64_t first, int64_t count) {
  static thread_local std::vector<float> scratch;
  Layout part = *rows[0].layout;
  part.outputs = std::min(count * PANEL, part.outputs - first * PANEL);
  scratch.resize(std::max(scratch.size(), rows.size() * (part.inputs + part.outputs)));
  float *x = scratch.data(), *y = x + rows.size() * part.inputs;
  for (size_t i = 0; i < rows.size(); i++) std::copy_n(rows[i].x, part.inputs, x + i * part.inputs);
  matmul(part, rows[0].w + first * PANEL * part.record_words(), x, rows.size(), y);
  for (size_t i = 0; i < rows.size(); i++) std::copy_n(y + i * part.outputs, part.outputs, rows[i].y + first * PANEL);
}

// The panels of all the chosen matrices make one job.
inline void expert_matmul(std::vector<RoutedRow> rows) {
  if (rows.empty()) return;
  std::sort(rows.begin(), rows.end(), [](const RoutedRow& a, const RoutedRow& b) { return std::less()(a.w, b.w); });
  std::vector<std::span<const RoutedRow>> groups;
  int64_t panels = 0;
  for (size_t first = 0, end = 1; end <= rows.size(); end++) {
    if (end < rows.size() && rows[end].w == rows[first].w) continue;
    groups.emplace_back(&rows[first], end - first);
    panels += ceil_div(rows[first].layout->outputs, PANEL);
    first = end;
  }
  parallel(panels, ceil_div(16384, rows[0].layout->record_words() * PANEL), [&](int64_t begin, int64_t end) {
    for (const auto& group : groups) {
      const int64_t own = ceil_div(group[0].layout->outputs, PANEL), first = std::max<int64_t>(begin, 0);
      if (first < std::min(end, own)) multiply_panels(group, first, std::min(end, own) - first);
      begin -= own, end -= own;
    }
  });
}

struct SwiGLUs {
  Matrices gate, up, down;
};

// Qwen's sparse block: the experts that a softmax router likes best, and perhaps a shared one with a gate of its own.
struct Mixture {
  struct Shared {
    Matrices gate;
    SwiGLUs expert;
  };

  Matrices router;
  SwiGLUs experts;
  std::optional<Shared> shared;
  int64_t active;   // A row has this many routed experts.
  bool normalized;  // Their weights sum to 1.

  void operator()(const float* x, int64_t rows, float* y) const {
    const int64_t width = router.layout.inputs, count = router.layout.outputs;
    std::vector<float> logits(rows * count), shared_logits(rows);
    std::vector<RoutedRow> job;
    for (int64_t row = 0; row < rows; row++) {
      job.push_back(router.route(0, x + row * width, &logits[row * count]));
      if (shared) job.push_back(shared->gate.route(0, x + row * width, &shared_logits[row]));
    }
    expert_matmul(std::move(job));
    std::vector<Choice> choices;
    for (int64_t row = 0; row < rows; row++) {
      choose(row, &logits[row * count], choices);
      if (shared) choices.push_back({row, &shared->expert, 0, 1 / (1 + std::exp(-shared_logits[row]))});
    }
    mix(choices, x, rows, y);
  }

 private:
  struct Choice {
    int64_t row;
    const SwiGLUs* among;
    int64_t expert;
    float weight;
  };

  // Adds a row's experts, the best first. It overwrites their logits.
  void choose(int64_t row, float* logits, std::vector<Choice>& choices) const {
    const int64_t count = router.layout.outputs;
    const float peak = logits[argmax(logits, count)];
    float total = 0;
    for (int64_t i = 0; i < active; i++) {
      const int64_t best = argmax(logits, count);
      choices.push_back({row, &experts, best, std::exp(logits[best] - peak)});
      total += choices.back().weight;
      logits[best] = -INFINITY;
    }
    if (!normalized)
      for (int64_t i = 0; i < count; i++) total += std::exp(logits[i] - peak);
    for (Choice& choice : std::span(choices).last(active)) choice.weight /= total;
  }

  void mix(const std::vector<Choice>& choices, const float* x, int64_t rows, float* y) const {
    const int64_t width = router.layout.inputs, each = choices.size() / rows;
    int64_t inner = 0;
    for (const Choice& choice : choices) inner += choice.among->gate.layout.outputs;
    static thread_local std::vector<float> scratch;
    scratch.resize(std::max(scratch.size(), 2 * inner + choices.size() * width));
    float *gates = scratch.data(), *ups = gates + inner, *results = ups + inner;
    std::vector<RoutedRow> into, out_of;
    for (int64_t at = 0; const auto& [row, among, expert, weight] : choices) {
      into.push_back(among->gate.route(expert, x + row * width, gates + at));
      into.push_back(among->up.route(expert, x + row * width, ups + at));
      out_of.push_back(among->down.route(expert, gates + at, results + out_of.size() * width));
      at += among->gate.layout.outputs;
    }
    expert_matmul(std::move(into));
    swiglu(gates, ups, inner, gates);
    expert_matmul(std::move(out_of));
    parallel(rows, ceil_div(FLOATS_PER_TASK, each * width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row++)
        for (int64_t i = 0; i < width; i += LANES) {
          Floats total{};
          for (int64_t own = row * each; own < (row + 1) * each; own++)
            total = fma(splat(choices[own].weight), load_some(results + own * width + i, width - i), total);
          store_some(y + row * width + i, total, width - i);
        }
    });
  }
};

}  // namespace mlxspec
