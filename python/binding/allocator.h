// Workspace from PyTorch's allocator.

#ifndef KEEL_PYTHON_BINDING_ALLOCATOR_H_
#define KEEL_PYTHON_BINDING_ALLOCATOR_H_

#include <nanobind/nanobind.h>

#include <algorithm>
#include <list>
#include <utility>

#include "guards/allocator.h"
#include "guards/status_macros.h"
#include "python/binding/errors.h"

namespace keel::python {

// A call into Python takes longer than a launch, and an operation may ask for dozens of small
// pieces. So those share a block, which goes back when its last piece does.
class PythonAllocator final : public Allocator {
 public:
  // allocate(bytes) returns a tensor.
  explicit PythonAllocator(nanobind::object allocate) : allocate_(std::move(allocate)) {}

  absl::StatusOr<void*> Allocate(size_t bytes, Stream /*stream*/) override {
    constexpr size_t kPieceAlignment = 256, kSharedBlock = 1 << 20;
    bytes = (bytes + kPieceAlignment - 1) / kPieceAlignment * kPieceAlignment;
    auto block =
        std::ranges::find_if(blocks_, [&](const Block& b) { return b.used + bytes <= b.size; });
    if (block == blocks_.end()) {
      KEEL_RETURN_IF_ERROR(CallPython(absl::StatusCode::kResourceExhausted, [&] {
        const size_t size = std::max(bytes, kSharedBlock);
        const nanobind::object owner = allocate_(size);
        block = blocks_.insert(block,
                               {owner, nanobind::cast<uintptr_t>(owner.attr("data_ptr")()), size});
      }));
    }
    ++block->pieces;
    return reinterpret_cast<void*>(block->address +
                                   std::exchange(block->used, block->used + bytes));
  }

  void Deallocate(void* pointer, size_t /*bytes*/, Stream /*stream*/) override {
    const auto block = std::ranges::find_if(blocks_, [&](const Block& b) {
      return reinterpret_cast<uintptr_t>(pointer) - b.address < b.size;
    });
    if (--block->pieces > 0) return;
    const nanobind::gil_scoped_acquire gil;
    blocks_.erase(block);
  }

 private:
  struct Block {
    nanobind::object owner;
    uintptr_t address;
    size_t size, used = 0;
    int pieces = 0;
  };

  nanobind::object allocate_;
  std::list<Block> blocks_;
};

}  // namespace keel::python

#endif  // KEEL_PYTHON_BINDING_ALLOCATOR_H_
