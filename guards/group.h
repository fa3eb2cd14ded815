// A Group is an ordered list of devices that work on one batch. Its "members" are the ranks that
// this process drives: all of them, or one. Create it with nccl.h, and use it with //distributed.
//
// Every rank must make the same calls in the same order, and then gets the same status from each. A
// group of one process learns that without waiting for its GPUs. Across processes, each agreement
// exchanges a kilobyte per rank and waits for it.

#ifndef KEEL_GUARDS_GROUP_H_
#define KEEL_GUARDS_GROUP_H_

#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "guards/context.h"
#include "guards/shard_layout.h"

namespace keel {

namespace internal {
class Ranks;
}

class Group {
 public:
  Group(Group&&) noexcept;
  Group& operator=(Group&&) noexcept;
  ~Group();

  int size() const;
  int members() const;
  int rank(int member) const;
  // For queuing work of your own. Do not replace it or move from it.
  Context& context(int member);

  // Waits for all work. A fault on any rank is reported on every rank, with that rank and the
  // global position, and all faults are cleared. Use this in place of the contexts' own
  // Synchronize().
  absl::Status Synchronize();

  // The fault behind the latest OutOfRange, whichever rank met it.
  const std::optional<FaultFields>& last_fault() const;

  // Whether a lost rank or a failed exchange has ended the group, and freed its communicators.
  bool aborted() const;

  // For Keel's own use.
  explicit Group(std::unique_ptr<internal::Ranks> ranks);
  internal::Ranks& ranks() const { return *ranks_; }

 private:
  std::unique_ptr<internal::Ranks> ranks_;
};

}  // namespace keel

#endif  // KEEL_GUARDS_GROUP_H_
