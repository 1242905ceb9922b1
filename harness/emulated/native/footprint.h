// The bytes that a tensor covers, and whether two tensors share one.
#pragma once
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

namespace emulated {
using namespace at;

// Runs of `run` bytes from the address `begin` on, repeated along each of `dims`.
struct Footprint {
  struct Dim {
    int64_t stride, count;
    auto operator<=>(const Dim&) const = default;
  };
  int64_t begin, run;
  std::vector<Dim> dims;  // by rising stride, and empty if there are no gaps

  auto operator<=>(const Footprint&) const = default;

  // The distance from the first byte to the end of the last, over the `depth` innermost dims.
  int64_t span(size_t depth) const {
    int64_t bytes = run;
    for (size_t i = 0; i < depth; ++i) bytes += dims[i].stride * (dims[i].count - 1);
    return bytes;
  }
  int64_t end() const { return begin + span(dims.size()); }
};

inline Footprint footprint_of(const Tensor& t) {
  const int64_t item = t.itemsize(),
                begin = int64_t(t.storage().data()) + t.storage_offset() * item;
  if (t.is_non_overlapping_and_dense()) return {begin, t.numel() * item};
  std::vector<Footprint::Dim> dims;
  for (int64_t i = 0; i < t.dim(); ++i)
    if (t.size(i) > 1 && t.stride(i)) dims.push_back({t.stride(i) * item, t.size(i)});
  std::sort(dims.begin(), dims.end());
  Footprint bytes{begin, item};
  for (auto [stride, count] : dims) {
    if (bytes.dims.empty() && stride <= bytes.run)
      bytes.run += stride * (count - 1);
    else
      bytes.dims.push_back({stride, count});
  }
  return bytes;
}

// One slice of a footprint: its `depth` innermost dims, placed at `begin`.
struct Piece {
  const Footprint* whole;
  int64_t begin;
  size_t depth;

  int64_t end() const { return begin + whole->span(depth); }
  int64_t stride() const { return depth ? whole->dims[depth - 1].stride : 0; }
};

// Cuts up the piece with the longer stride, and tries those of its slices that reach the other.
inline bool overlap(Piece a, Piece b) {
  if (a.end() <= b.begin || b.end() <= a.begin) return false;
  if (!a.depth && !b.depth) return true;
  if (a.stride() < b.stride()) std::swap(a, b);
  const auto [stride, count] = a.whole->dims[a.depth - 1];
  const int64_t reach = a.whole->span(a.depth - 1), end = b.end();
  for (int64_t i = std::max<int64_t>(0, (b.begin - a.begin - reach) / stride);
       i < count && a.begin + i * stride < end; ++i)
    if (overlap(Piece{a.whole, a.begin + i * stride, a.depth - 1}, b)) return true;
  return false;
}

inline bool overlap(const Footprint& a, const Footprint& b) {
  return overlap(Piece{&a, a.begin, a.dims.size()}, Piece{&b, b.begin, b.dims.size()});
}

}  // namespace emulated
