// One sequence's rows of a pass: where each stands, and which keys it sees.
#pragma once

#include <vector>

#include "attention.h"

namespace mlxspec {

struct Rows {
  int64_t offset, count;  // `count` rows follow the `offset` that the sequence has run
  // A tree's nodes, which are the last rows in the cache once this pass has written its own. A chain has none.
  std::vector<int> parents;

  int64_t position(int64_t row) const { return parents.empty() ? offset + row : node_position(earlier() + row); }

  // What the rows see of a cache that had `filled` keys before them. `tails` keeps what the result points into.
  std::vector<Sight> sights(int64_t filled, int64_t window, std::vector<float>& tails) const {
    const int64_t nodes = parents.size(), tail_from = filled - earlier();
    tails.assign(count * nodes, HIDDEN);
    std::vector<Sight> found;
    for (int64_t row = 0; row < count; row++) {
      const int64_t oldest = window ? position(row) - window + 1 : 0;
      const int64_t first = std::max<int64_t>(oldest - (offset - filled), 0);
      if (!nodes) {
        found.push_back({first, 0, nullptr});
        continue;
      }
      float* tail = tails.data() + row * nodes;
      for (int64_t node = earlier() + row; node >= 0 && node_position(node) >= oldest; node = parents[node])
        tail[node] = 0;
      found.push_back({std::min(first, tail_from), tail_from, tail});
    }
    return found;
  }

  // How many of the tree's nodes came in earlier passes.
  int64_t earlier() const { return parents.empty() ? 0 : parents.size() - count; }

 private:
  int64_t node_position(int64_t node) const {
    int64_t depth = 0;
    while ((node = parents[node]) >= 0) depth++;
    return offset - earlier() + depth;
  }
};

// The cosines and sines for every row of a pass. The blocks that turn alike share them.
class Angles {
 public:
  const float* of(const std::vector<Rows>& sequences, const float* periods, const Rotation& turn) {
    const bool known =
        turn.scale == scale_ && std::equal(periods_.begin(), periods_.end(), periods, periods + turn.pairs);
    if (known || !turn.pairs) return table_.data();
    periods_.assign(periods, periods + turn.pairs), scale_ = turn.scale;
    table_.clear();
    for (const auto& rows : sequences)
      for (int64_t row = 0; row < rows.count; row++) {
        table_.resize(table_.size() + 2 * turn.pairs);
        turn.angles(rows.position(row), periods, table_.data() + table_.size() - 2 * turn.pairs);
      }
    return table_.data();
  }

 private:
  std::vector<float> periods_, table_;
  float scale_ = 0;
};

}  // namespace mlxspec
