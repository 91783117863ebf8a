// Each row times the matrix of its own expert. Rows are grouped by expert, so that a chosen matrix is read once.
#pragma once

#include <span>

#include "matmul.h"

namespace mlxspec {

struct RoutedRow {
  int64_t expert;
  const float* x;
  float* y;
};

// `w` holds the experts' panels, one expert after another. All of them are one job, whose items are panels.
inline void expert_matmul(const Layout& layout, const uint32_t* w, std::vector<RoutedRow> rows) {
  std::sort(rows.begin(), rows.end(), [](const RoutedRow& a, const RoutedRow& b) { return a.expert < b.expert; });
  std::vector<std::span<const RoutedRow>> groups;
  for (size_t first = 0, end = 1; end <= rows.size(); end++)
    if (end == rows.size() || rows[end].expert != rows[first].expert) {
      groups.emplace_back(&rows[first], end - first);
      first = end;
    }
  const int64_t panels = ceil_div(layout.outputs, PANEL), panel_words = layout.record_words() * PANEL;
  parallel(groups.size() * panels, ceil_div(32768, panel_words), [&](int64_t begin, int64_t end) {
    static thread_local std::vector<float> scratch;
    while (begin < end) {
      const auto group = groups[begin / panels];
      const int64_t first = begin % panels, count = std::min(end - begin, panels - first);
      Layout part = layout;
      part.outputs = std::min(count * PANEL, layout.outputs - first * PANEL);
      scratch.resize(std::max(scratch.size(), group.size() * (part.inputs + part.outputs)));
      float *x = scratch.data(), *y = x + group.size() * part.inputs;
      for (size_t i = 0; i < group.size(); i++) std::copy_n(group[i].x, part.inputs, x + i * part.inputs);
      matmul(part, w + (group[0].expert * panels + first) * panel_words, x, group.size(), y);
      for (size_t i = 0; i < group.size(); i++)
        std::copy_n(y + i * part.outputs, part.outputs, group[i].y + first * PANEL);
      begin += count;
    }
  });
}

}  // namespace mlxspec
