// Groups whose collectives are NCCL's. Only this target links NCCL.
//
//   KEEL_ASSIGN_OR_RETURN(std::vector<keel::Device> devices, keel::ParseDevices("1,2,3"));
//   KEEL_ASSIGN_OR_RETURN(keel::Group group, keel::CreateNcclGroup(devices));
//
// If a rank is lost, a call returns DeadlineExceeded within the timeout, or Unavailable if NCCL
// notices first. Group::aborted() is then true, and the group is of no further use. The abort
// adds up to five seconds; if a graph has captured the group's calls, it ends in the background
// once that graph is destroyed.
//
// NCCL must be 2.23 or later. Two of its rules hold for groups: all ranks on a machine destroy
// theirs together, and a CUDA graph that captured a group's calls is destroyed before the group.
// Launch such graphs from one thread for each GPU.

#ifndef KEEL_GUARDS_NCCL_H_
#define KEEL_GUARDS_NCCL_H_

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "guards/context.h"
#include "guards/group.h"

// An ncclComm_t is a pointer to this.
struct ncclComm;

namespace keel {

struct NcclOptions {
  // It covers all work queued before a wait, so it must be longer than the longest step.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
};

// One process with several GPUs. Rank r is devices[r].
absl::StatusOr<Group> CreateNcclGroup(const std::vector<Device>& devices,
                                      const NcclOptions& options = {});

// The same on contexts that you made, with your own streams or allocators.
absl::StatusOr<Group> CreateNcclGroupOn(std::vector<Context> contexts,
                                        const NcclOptions& options = {});

// One rank in each process. One of them makes the id, 128 bytes, and you pass it to the others.
absl::StatusOr<std::string> NewNcclId();
absl::StatusOr<Group> JoinNcclGroup(Context context, std::string_view id, int rank, int size,
                                    const NcclOptions& options = {});

// One rank on the caller's communicator. Destroy that after the group, unless Group::aborted(): an
// abort is the only way to end a wait for a lost rank, and NCCL frees what it aborts. The timeout
// cannot interrupt a blocking communicator while it connects.
absl::StatusOr<Group> AdoptNcclCommunicator(Context context, ncclComm* communicator,
                                            const NcclOptions& options = {});

}  // namespace keel

#endif  // KEEL_GUARDS_NCCL_H_
