#include "guards/internal/host_allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "guards/status_macros.h"

namespace keel::internal {

absl::StatusOr<void*> AllocateHost(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const bool large = bytes >= kHugePage;
  void* pointer = nullptr;
  if (posix_memalign(&pointer, large ? kHugePage : Allocator::kAlignment, bytes) != 0) {
    return absl::ResourceExhaustedError(absl::StrCat("out of memory on cpu for ", bytes, " bytes"));
  }
  if (large) madvise(pointer, bytes, MADV_HUGEPAGE);  // Advice only: failure is harmless.
  return pointer;
}

absl::StatusOr<void*> HostAllocator::Allocate(size_t bytes, Stream /*stream*/) {
  void* pointer = nullptr;
  if (const auto fit = free_.lower_bound(bytes); fit != free_.end() && fit->first / 2 <= bytes) {
    bytes = fit->first;
    pointer = fit->second;
    free_.erase(fit);
  } else {
    if (held_ + bytes > 2 * std::max(peak_, in_use_ + bytes)) Trim();
    KEEL_ASSIGN_OR_RETURN(pointer, AllocateHost(bytes));
    held_ += bytes;
  }
  capacities_[pointer] = bytes;
  in_use_ += bytes;
  peak_ = std::max(peak_, in_use_);
  return pointer;
}

void HostAllocator::Deallocate(void* pointer, size_t /*bytes*/, Stream /*stream*/) {
  const size_t capacity = capacities_.extract(pointer).mapped();
  in_use_ -= capacity;
  free_.emplace(capacity, pointer);
  while (in_use_ == 0 && held_ > kMostKept) {
    const auto largest = free_.extract(std::prev(free_.end()));
    std::free(largest.mapped());
    held_ -= largest.key();
  }
}

void HostAllocator::Trim() {
  for (const auto& [capacity, pointer] : free_) std::free(pointer);
  free_.clear();
  held_ = in_use_;
}

}  // namespace keel::internal
