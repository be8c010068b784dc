// How vectors cover a geometry. Host code only. With 4 elements per vector, [....]:
//
//   Planar, inner = 8          [0000][0000] [1111][1111]   next row
//   Planar, peeled, inner = 9  [0000][0000] 0   111 [1111] 11   22 [2222] 222   3 [3333][3333]
//   Interleaved, inner = 1     [0123] [4567]               next row
//   Interleaved, inner = 3     [0001] [1122] [2333]        next row
//   Interleaved, 2 folded rows [0123] [4501] [2345]        next two rows
//
// A digit is an element's channel. Peeled elements take scalar loads. Every run of a channel has
// the same alignment, and every run is given the vector count of the worst aligned one.
//
// Short folded rows make one tile. Long ones are tiled as if each row had channels of its own, so
// that a tile stays narrow. A channel then has a replica in each row, possibly in another tile.
#pragma once

#include <numeric>

#include "cuda/backend.h"

namespace talu::cuda {

struct Tiling {
  static constexpr int64_t kMaxShortRow = 64;  // In elements.

  int64_t rows;
  int64_t row_stride;   // In vectors.
  int64_t run_vectors;  // A thread's consecutive vectors in a row.
  int64_t peeled;       // The elements of a run that no vector covers.
  int64_t width;        // The threads that cover a row.
  // The narrowest tile that holds whole channels. Every tile is a multiple of it.
  int64_t unit_threads, unit_channels;
  int64_t replicas = 1;

  Tiling(Geometry geometry, Traversal traversal, int vec_size) {
    const auto [outer, channels, inner] = geometry;
    const int64_t inner_alignment = std::gcd<int64_t>(inner, vec_size);
    if (traversal == Traversal::kInterleaved) {
      const int64_t folded_rows = vec_size / std::gcd<int64_t>(channels * inner, vec_size);
      rows = outer / folded_rows;
      width = row_stride = folded_rows * channels * inner / vec_size;
      run_vectors = 1;
      peeled = 0;
      if (folded_rows > 1 && channels * inner <= kMaxShortRow) {
        unit_channels = channels;
        unit_threads = width;
      } else {
        unit_channels = vec_size / inner_alignment;
        unit_threads = inner / inner_alignment;
        replicas = folded_rows;
      }
    } else {
      rows = outer;
      row_stride = channels * inner / vec_size;
      run_vectors = (inner - (channels > 1 ? vec_size - inner_alignment : 0)) / vec_size;
      peeled = inner - run_vectors * vec_size;
      width = channels;
      unit_threads = unit_channels = 1;
    }
  }

  Tiling(const KernelParams& params, const KernelInfo& kernel)
      : Tiling(params.geometry, kernel.traversal, kernel.vec_size) {}

  // The vectors that one thread across a tile shares with the threads of the same index.
  int64_t count_vectors() const { return rows * run_vectors; }
  int64_t count_tiles(int threads_per_tile) const { return ceil_div(width, threads_per_tile); }
};

}  // namespace talu::cuda
