#include "guards/nccl.h"

#include <nccl.h>

#include <algorithm>
#include <future>
#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "guards/buffer.h"
#include "guards/device_guard.h"
#include "guards/internal/context_state.h"
#include "guards/internal/ranks.h"
#include "guards/status_macros.h"

namespace keel {
namespace {

using internal::Ranks;
using internal::Transfer;

constexpr std::chrono::milliseconds kAbortPatience = std::chrono::seconds(5);

absl::Status NcclStatus(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "NCCL failed in ", what, ": ", ncclGetErrorString(result), ". NCCL_DEBUG=WARN tells more."));
}

ncclDataType_t NcclType(DType dtype) {
  constexpr ncclDataType_t kTypes[] = {ncclUint8,   ncclFloat16, ncclBfloat16, ncclFloat32,
                                       ncclFloat64, ncclUint8,   ncclInt32,    ncclInt64};
  return kTypes[static_cast<int>(dtype)];
}

// NCCL switches devices with cudaSetDevice and switches back. Every call to it is made under a
// guard, so that "back" is never GPU 0, and the caller's context returns.
class Nccl final : public internal::Collectives {
 public:
  Nccl(const std::vector<Context>& contexts, int first_rank, int size, const NcclOptions& options)
      : first_rank_(first_rank), size_(size), timeout_(options.timeout) {
    for (const Context& context : contexts)
      members_.push_back({context.device(), context.state().gpu.get()});
  }

  ~Nccl() override {
    if (!owned_ || !Wait().ok()) return;
    for (const Member& member : members_) Release(member, ncclCommDestroy);
  }

  // Up front, so that running out of memory later can still be told to the other processes.
  absl::Status MakeMailbox() {
    if (std::ssize(members_) == size_) return absl::OkStatus();
    KEEL_ASSIGN_OR_RETURN(
        mailbox_, Buffer::Allocate(members_[0].device, DType::kU8, {size_, kProposalBytes}));
    return absl::OkStatus();
  }

  void Adopt(ncclComm_t communicator) { members_[0].communicator = communicator; }

  absl::Status Connect(const ncclUniqueId& id) {
    owned_ = true;
    return InGroup(std::ssize(members_), [&](int64_t m) -> absl::Status {
      KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(members_[m].device));
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;  // So that no call can outlast the timeout.
      return NcclStatus(ncclCommInitRankConfig(&members_[m].communicator, size_, id,
                                               first_rank_ + static_cast<int>(m), &config),
                        "connecting");
    });
  }

  absl::Status Run(const std::vector<Transfer>& transfers) override {
    return InGroup(std::ssize(transfers),
                   [&](int64_t i) { return NcclStatus(Queue(transfers[i]), "a collective"); });
  }

  // Where there are several processes, each has one rank.
  absl::Status ShareProposals(void* proposals) override {
    KEEL_RETURN_IF_ERROR(Wait());  // The caller may have queued collectives of its own.
    KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(members_[0].device));
    internal::GpuQueue& queue = *members_[0].queue;
    const TensorView all = mailbox_->view(), mine = all.Slice(0, first_rank_, first_rank_ + 1);
    KEEL_RETURN_IF_ERROR(queue.CopyBytes(
        mine.data, static_cast<char*>(proposals) + first_rank_ * kProposalBytes, kProposalBytes));
    KEEL_RETURN_IF_ERROR(Run({{Transfer::Kind::kAllGather, 0, mine, all}}));
    KEEL_RETURN_IF_ERROR(Wait());  // The copy would wait without a time limit.
    KEEL_RETURN_IF_ERROR(queue.CopyBytes(proposals, all.data, all.size()));
    return queue.Wait();
  }

  absl::Status Wait() override {
    return Until([](const Member& member) -> absl::StatusOr<bool> {
      KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(member.device));
      return member.queue->Idle();
    });
  }

  bool aborted() const override { return !broken_.ok(); }

 private:
  struct Member {
    Device device;
    internal::GpuQueue* queue;
    ncclComm_t communicator = nullptr;
  };

  ncclResult_t Queue(const Transfer& t) const {
    using enum Transfer::Kind;
    ncclComm_t communicator = members_[t.member].communicator;
    const Stream stream = members_[t.member].queue->stream();
    const ncclDataType_t type = NcclType((t.from.present() ? t.from : t.to).dtype);
    if (t.kind == kAllGather || t.kind == kAllReduce) {
      const size_t count = t.from.size();
      if (count == 0) return ncclSuccess;
      return t.kind == kAllGather
                 ? ncclAllGather(t.from.data, t.to.data, count, type, communicator, stream)
                 : ncclAllReduce(t.from.data, t.to.data, count, type, ncclSum, communicator,
                                 stream);
    }
    const bool gathers = t.kind == kGatherRows;
    const int rank = first_rank_ + t.member;
    const auto point_to_point = [&](bool sends, const TensorView& rows, int peer) {
      if (rows.size() == 0) return ncclSuccess;
      return sends ? ncclSend(rows.data, rows.size(), type, peer, communicator, stream)
                   : ncclRecv(rows.data, rows.size(), type, peer, communicator, stream);
    };
    if (t.root >= 0 && t.root != rank)
      return point_to_point(gathers, gathers ? t.from : t.to, t.root);
    // One call for each rank moves exactly its rows, where an all-gather would pad to the most.
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < size_ && (result == ncclSuccess || result == ncclInProgress);
         ++peer) {
      const TensorView rows = t.layout.Part(gathers ? t.to : t.from, peer);
      if (rows.size() == 0 || peer == t.root) continue;
      result = t.root >= 0 ? point_to_point(!gathers, rows, peer)
               : gathers   ? ncclBroadcast(rows.data, rows.data, rows.size(), type, peer,
                                           communicator, stream)
                           : ncclReduce(rows.data, peer == rank ? t.to.data : nullptr, rows.size(),
                                        type, ncclSum, peer, communicator, stream);
    }
    return result;
  }

  // One thread may drive several ranks only inside a group. Returns once the calls are on the
  // streams.
  absl::Status InGroup(int64_t calls, absl::FunctionRef<absl::Status(int64_t)> call) {
    KEEL_RETURN_IF_ERROR(broken_);
    KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(members_[0].device));
    KEEL_RETURN_IF_ERROR(NcclStatus(ncclGroupStart(), "ncclGroupStart"));
    absl::Status status;
    for (int64_t i = 0; i < calls && status.ok(); ++i) status = call(i);
    status.Update(NcclStatus(ncclGroupEnd(), "ncclGroupEnd"));
    return status.ok() ? Until([](const Member&) { return true; }) : Break(status);
  }

  // Waits until each member's communicator is idle and `done`.
  absl::Status Until(absl::FunctionRef<absl::StatusOr<bool>(const Member&)> done) {
    KEEL_RETURN_IF_ERROR(broken_);
    const auto start = std::chrono::steady_clock::now();
    for (auto member = members_.begin(); member != members_.end();) {
      ncclResult_t state = ncclSuccess;
      absl::Status status =
          NcclStatus(ncclCommGetAsyncError(member->communicator, &state), "ncclCommGetAsyncError");
      status.Update(NcclStatus(state, "an exchange with another rank"));
      if (!status.ok()) return Break(status);
      KEEL_ASSIGN_OR_RETURN(const bool finished, state == ncclSuccess ? done(*member) : false);
      const auto waited = std::chrono::steady_clock::now() - start;
      if (finished) {
        ++member;
      } else if (waited > timeout_) {
        return Break(absl::DeadlineExceededError(
            absl::StrCat(member->device, " waited ", timeout_.count(),
                         " ms for the other ranks. One was lost, or made different calls.")));
      } else if (waited > std::chrono::milliseconds(1)) {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
    return absl::OkStatus();
  }

  // Aborting at once ends the kernels that wait for a lost rank. But ncclCommAbort then blocks for
  // as long as a graph lives that captured the communicator, and the caller cannot destroy that
  // before this returns. So each abort has a thread, which is left behind if it takes long.
  absl::Status Break(const absl::Status& cause) {
    std::vector<std::future<void>> aborts;
    for (const Member& member : members_) {
      std::packaged_task<void()> abort([member] { Release(member, ncclCommAbort); });
      aborts.push_back(abort.get_future());
      std::thread(std::move(abort)).detach();
    }
    const auto deadline = std::chrono::steady_clock::now() + std::min(timeout_, kAbortPatience);
    for (const std::future<void>& abort : aborts) abort.wait_until(deadline);
    broken_ = absl::Status(
        cause.code(), absl::StrCat(cause.message(), " The group's communicators were aborted."));
    return broken_;
  }

  static void Release(const Member& member, ncclResult_t (*release)(ncclComm_t)) {
    const absl::StatusOr<DeviceGuard> guard = DeviceGuard::Enter(member.device);
    if (member.communicator != nullptr) release(member.communicator);
  }

  std::vector<Member> members_;
  const int first_rank_, size_;
  const std::chrono::milliseconds timeout_;
  std::optional<Buffer> mailbox_;
  bool owned_ = false;
  absl::Status broken_;
};

absl::StatusOr<Group> Connect(std::vector<Context> contexts, std::string_view id, int first_rank,
                              int size, const NcclOptions& options) {
  ncclUniqueId unique;
  if (id.size() != sizeof unique)
    return absl::InvalidArgumentError(
        absl::StrCat("the NCCL id has ", id.size(), " bytes; expected ", sizeof unique, "."));
  if (first_rank < 0 || first_rank >= size)
    return absl::InvalidArgumentError(
        absl::StrCat("rank ", first_rank, " is not in a group of ", size, "."));
  for (const Context& context : contexts) {
    if (!context.device().is_cuda())
      return absl::InvalidArgumentError("NCCL connects GPUs, and one of the devices is cpu.");
    if (std::ranges::count(contexts, context.device(), &Context::device) > 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("the group names ", context.device(), " twice."));
    }
  }
  id.copy(unique.internal, sizeof unique);
  auto nccl = std::make_unique<Nccl>(contexts, first_rank, size, options);
  KEEL_RETURN_IF_ERROR(nccl->Connect(unique));
  KEEL_RETURN_IF_ERROR(nccl->MakeMailbox());
  return Ranks::CreateGroup(std::move(contexts), first_rank, size, std::move(nccl));
}

std::vector<Context> Alone(Context context) {
  std::vector<Context> contexts;
  contexts.push_back(std::move(context));
  return contexts;
}

}  // namespace

absl::StatusOr<std::string> NewNcclId() {
  ncclUniqueId id;
  KEEL_RETURN_IF_ERROR(NcclStatus(ncclGetUniqueId(&id), "ncclGetUniqueId"));
  return std::string(id.internal, sizeof id);
}

absl::StatusOr<Group> CreateNcclGroup(const std::vector<Device>& devices,
                                      const NcclOptions& options) {
  std::vector<Context> contexts;
  for (Device device : devices) {
    KEEL_ASSIGN_OR_RETURN(Context context, Context::Create(device));
    contexts.push_back(std::move(context));
  }
  return CreateNcclGroupOn(std::move(contexts), options);
}

absl::StatusOr<Group> CreateNcclGroupOn(std::vector<Context> contexts, const NcclOptions& options) {
  if (contexts.empty()) return absl::InvalidArgumentError("a group needs at least one GPU.");
  KEEL_ASSIGN_OR_RETURN(const DeviceGuard guard, DeviceGuard::Enter(contexts[0].device()));
  KEEL_ASSIGN_OR_RETURN(const std::string id, NewNcclId());
  const auto size = static_cast<int>(contexts.size());
  return Connect(std::move(contexts), id, 0, size, options);
}

absl::StatusOr<Group> JoinNcclGroup(Context context, std::string_view id, int rank, int size,
                                    const NcclOptions& options) {
  return Connect(Alone(std::move(context)), id, rank, size, options);
}

absl::StatusOr<Group> AdoptNcclCommunicator(Context context, ncclComm* communicator,
                                            const NcclOptions& options) {
  int rank = 0, size = 0, ordinal = 0;
  KEEL_RETURN_IF_ERROR(NcclStatus(ncclCommUserRank(communicator, &rank), "ncclCommUserRank"));
  KEEL_RETURN_IF_ERROR(NcclStatus(ncclCommCount(communicator, &size), "ncclCommCount"));
  KEEL_RETURN_IF_ERROR(NcclStatus(ncclCommCuDevice(communicator, &ordinal), "ncclCommCuDevice"));
  if (context.device() != Device::Cuda(ordinal)) {
    return absl::InvalidArgumentError(absl::StrCat("the communicator belongs to cuda:", ordinal,
                                                   ", but the context is for ", context.device(),
                                                   "."));
  }
  std::vector<Context> contexts = Alone(std::move(context));
  auto nccl = std::make_unique<Nccl>(contexts, rank, size, options);
  nccl->Adopt(communicator);
  KEEL_RETURN_IF_ERROR(nccl->MakeMailbox());
  return Ranks::CreateGroup(std::move(contexts), rank, size, std::move(nccl));
}

}  // namespace keel
