// Prints how many GB/s some threads read from memory: the median of five passes, for the best way of reading.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

typedef long Line __attribute__((vector_size(64)));
constexpr size_t BYTES = 1 << 30, PIECE = (2 << 20) / sizeof(Line);
volatile long kept;

template <int STREAMS>
double read(const Line* lines, int threads) {
  std::vector<double> speeds;
  for (int pass = 0; pass < 5; pass++) {
    auto started = std::chrono::steady_clock::now();
    std::atomic<size_t> next = 0;
    std::vector<std::jthread> readers;
    for (int thread = 0; thread < threads; thread++)
      readers.emplace_back([&] {
        long sums[8] = {};
        for (size_t at; (at = next.fetch_add(PIECE)) < BYTES / sizeof(Line);)
          for (size_t i = 0; i < PIECE / STREAMS; i++)
#pragma GCC unroll 8
            for (int s = 0; s < STREAMS; s++) sums[s] += lines[at + s * PIECE / STREAMS + i][0];  // brings its line
        for (long sum : sums) kept = sum;
      });
    readers.clear();
    speeds.push_back(BYTES / 1e9 / std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  std::ranges::sort(speeds);
  return speeds[2];
}

int main(int, char** arguments) {
  auto lines = static_cast<Line*>(aligned_alloc(2 << 20, BYTES));
  madvise(lines, BYTES, MADV_HUGEPAGE);
  std::memset(lines, 1, BYTES);
  int threads = atoi(arguments[1]);
  std::printf("%f\n", std::max({read<1>(lines, threads), read<4>(lines, threads), read<8>(lines, threads)}));
}
