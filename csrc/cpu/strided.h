// Locates the elements of a strided operand, and copies them to and from a dense buffer.
#pragma once

#include "cpu/simd.h"

namespace talu::cpu::TALU_ISA {

// Equally spaced runs of an operand. For 3 runs of length 2, with an element stride of 2:
//
//   operand   . . a . b . . . c . d . . . e . f      offset 2, pitch 6
//   buffer    a b c d e f                            buffer_pitch 2
struct Panel {
  int64_t offset, run_count, run_length, pitch, buffer_pitch;
};

// KernelParams::gaps, with a gap after every element as a stride, and the rest by increasing run.
class StridedLayout {
 public:
  explicit StridedLayout(const Gap* gaps) {
    for (int g = 0; g < kMaxGaps; ++g) {
      if (gaps[g].size == 0) continue;
      if (gaps[g].run == 1) {
        element_stride_ += gaps[g].size;
        continue;
      }
      int index = gap_count_++;
      for (; index > 0 && gaps_[index - 1].run > gaps[g].run; --index) {
        gaps_[index] = gaps_[index - 1];
      }
      gaps_[index] = gaps[g];
    }
  }

  int64_t element_stride() const { return element_stride_; }

  // Whether no gap falls inside a block that starts at a multiple of `block_size`.
  bool has_contiguous_blocks(int64_t block_size) const {
    for (int g = 0; g < gap_count_; ++g) {
      if (gaps_[g].run % block_size != 0) return false;
    }
    return element_stride_ == 1;
  }

  bool is_dense() const { return element_stride_ == 1 && gap_count_ == 0; }

  // The largest panel that starts at element `index` and has at most `count` elements.
  Panel get_panel(int64_t index, int64_t count) const {
    int64_t offset = index * element_stride_;
    for (int g = gap_count_ - 1; g >= 0; --g) {
      const auto [run, size] = gaps_[g];
      const int64_t position = index % run;
      offset += index / run * size;
      if (g == 0 && position == 0 && count >= run) {
        return {offset, count / run, run, run * element_stride_ + size, run};
      }
      count = min(count, run - position);
    }
    return {offset, 1, count, 0, 0};
  }

 private:
  Gap gaps_[kMaxGaps];
  int gap_count_ = 0;
  int64_t element_stride_ = 1;
};

enum class Direction { kToBuffer, kFromBuffer };

// The compiler turns these initializers into shuffles.
template <int parity, class Chunk, size_t... i>
TALU_INLINE Chunk deinterleave(Chunk first, Chunk second, std::index_sequence<i...>) {
  constexpr size_t kCount = sizeof...(i);
  return Chunk{(2 * i + parity < kCount ? first : second)[(2 * i + parity) % kCount]...};
}

template <int half, class Chunk, size_t... i>
TALU_INLINE Chunk interleave(Chunk even, Chunk odd, std::index_sequence<i...>) {
  constexpr size_t kStart = half * sizeof...(i);
  return Chunk{((kStart + i) % 2 ? odd : even)[(kStart + i) / 2]...};
}

template <class T, int length>
struct ChunkOf {
  using Element = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  typedef Element Type __attribute__((vector_size(length * sizeof(T))));
};

// With `paired`, copies two operands whose elements alternate in memory, as the columns of an NCHW
// pooling window do. Their buffers are `buffer_stride` apart. A run is covered by chunks of the
// largest power of two that fits, the last of which may overlap the one before it.
template <Direction direction, bool paired, class T, int length = TALU_VECTOR_BYTES / sizeof(T)>
void copy_panel(T* operand, T* buffer, int64_t buffer_stride, const Panel& panel) {
  if constexpr (length > 1) {
    if (panel.run_length < length) {
      return copy_panel<direction, paired, T, length / 2>(operand, buffer, buffer_stride, panel);
    }
  }
  using Chunk = typename ChunkOf<T, length>::Type;
  const auto copy_chunk = [=](T* strided, T* dense) {
    constexpr std::make_index_sequence<length> kLanes;
    if constexpr (!paired) {
      const bool to_buffer = direction == Direction::kToBuffer;
      store_as(to_buffer ? dense : strided, load_as<Chunk>(to_buffer ? strided : dense));
    } else if constexpr (direction == Direction::kToBuffer) {
      const Chunk first = load_as<Chunk>(strided), second = load_as<Chunk>(strided + length);
      store_as(dense, deinterleave<0>(first, second, kLanes));
      store_as(dense + buffer_stride, deinterleave<1>(first, second, kLanes));
    } else {
      const Chunk even = load_as<Chunk>(dense), odd = load_as<Chunk>(dense + buffer_stride);
      store_as(strided, interleave<0>(even, odd, kLanes));
      store_as(strided + length, interleave<1>(even, odd, kLanes));
    }
  };
  const auto [offset, run_count, run_length, pitch, buffer_pitch] = panel;
  const int64_t last = run_length - length, step = paired ? 2 : 1;
  for (int64_t run = 0; run < run_count; ++run) {
    T *const strided = operand + offset + run * pitch, *const dense = buffer + run * buffer_pitch;
    for (int64_t i = 0; i < last; i += length) copy_chunk(strided + i * step, dense + i);
    copy_chunk(strided + last * step, dense + last);
  }
}

// For any other element stride.
template <Direction direction, class T>
void copy_panel_by_element(T* operand, T* buffer, int64_t element_stride, const Panel& panel) {
  for (int64_t run = 0; run < panel.run_count; ++run) {
    const Panel elements{panel.offset + run * panel.pitch, panel.run_length, 1, element_stride, 1};
    copy_panel<direction, false, T, 1>(operand, buffer + run * panel.buffer_pitch, 0, elements);
  }
}

}  // namespace talu::cpu::TALU_ISA
