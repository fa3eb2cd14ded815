// Host memory: for buffers, and for the workspace of a CPU context.

#ifndef KEEL_GUARDS_INTERNAL_HOST_ALLOCATOR_H_
#define KEEL_GUARDS_INTERNAL_HOST_ALLOCATOR_H_

#include <cstddef>
#include <map>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "guards/allocator.h"

namespace keel::internal {

// Release the result with std::free.
absl::StatusOr<void*> AllocateHost(size_t bytes);

// Keeps freed blocks, because faulting in fresh pages takes longer than most kernels. It drops them
// rather than hold more than twice the most that was ever in use at once, or than kMostKept between
// calls.
class HostAllocator final : public Allocator {
 public:
  static constexpr size_t kMostKept = size_t{128} << 20;

  ~HostAllocator() override { Trim(); }
  absl::StatusOr<void*> Allocate(size_t bytes, Stream stream) override;
  void Deallocate(void* pointer, size_t bytes, Stream stream) override;

 private:
  void Trim();

  std::multimap<size_t, void*> free_;
  std::unordered_map<void*, size_t> capacities_;  // Of the blocks in use.
  size_t held_ = 0, in_use_ = 0, peak_ = 0;
};

}  // namespace keel::internal

#endif  // KEEL_GUARDS_INTERNAL_HOST_ALLOCATOR_H_
