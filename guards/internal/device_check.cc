#include "guards/device_check.h"

#include <algorithm>
#include <cstdint>

#include "absl/cleanup/cleanup.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guards/buffer.h"
#include "guards/context.h"
#include "guards/copy.h"
#include "guards/host_device.h"
#include "guards/internal/cuda/known_answer.h"
#include "guards/internal/cuda/platform.h"
#include "guards/operation.h"
#include "guards/status_macros.h"

namespace keel {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kBlocks = 1024;  // Several for every multiprocessor.
constexpr int64_t kSize = kBlocks * kThreads;

struct Subject {
  Context context;
  Buffer answers, inbox;
};

absl::Status Verify(Context& context, const Buffer& buffer, Device source,
                    std::string_view advice) {
  std::vector<float> got(kSize);
  KEEL_RETURN_IF_ERROR(Download(context, got.data(), buffer));
  int64_t wrong = 0;
  for (uint32_t i = 0; i < kSize; ++i)
    wrong += got[i] != internal::KnownAnswer(i, source.ordinal());
  if (wrong == 0) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("CUDA reported success, but %d of %d values are wrong%s. %s", wrong, kSize,
                      std::ranges::count(got, 0.0F) == kSize ? " (all zeros)" : "", advice));
}

absl::StatusOr<Subject> CheckKernel(Device device) {
  KEEL_ASSIGN_OR_RETURN(Context context, Context::Create(device));
  KEEL_ASSIGN_OR_RETURN(Buffer answers, Buffer::Allocate(device, DType::kF32, {kSize}));
  KEEL_ASSIGN_OR_RETURN(Buffer inbox, Buffer::Allocate(device, DType::kF32, {kSize}));
  if constexpr (kCudaBuild) {
    Operation op(context, "device_check");
    KEEL_RETURN_IF_ERROR(op.Zero(answers.view().data, kSize * sizeof(float)));
    KEEL_RETURN_IF_ERROR(op.Launch(internal::GetKnownAnswerKernel(), {kBlocks, kThreads},
                                   answers.view().as<float>(), device.ordinal()));
  }
  KEEL_RETURN_IF_ERROR(Verify(context, answers, device,
                              "Take this GPU out of use, and look for Xid errors in dmesg."));
  return Subject{std::move(context), std::move(answers), std::move(inbox)};
}

bool SetPeerAccess(const Subject& gpu, const Subject& peer, bool enabled) {
  const absl::StatusOr<DeviceGuard> guard = DeviceGuard::Enter(gpu.context.device());
  return guard.ok() && internal::SetPeerAccess(peer.context.device().ordinal(), enabled);
}

absl::Status CheckCopy(Subject& from, Subject& to) {
  // Without peer access the copy would go through the host, and miss the path that breaks.
  const bool opened[] = {SetPeerAccess(from, to, true), SetPeerAccess(to, from, true)};
  const absl::Cleanup restore = [&] {
    if (opened[0]) SetPeerAccess(from, to, false);
    if (opened[1]) SetPeerAccess(to, from, false);
  };
  KEEL_RETURN_IF_ERROR(
      Operation(to.context, "device_check").Zero(to.inbox.view().data, kSize * sizeof(float)));
  KEEL_RETURN_IF_ERROR(Copy(to.context, to.inbox, from.context, from.answers));
  return Verify(to.context, to.inbox, from.context.device(),
                "Peer copies are broken, usually by the IOMMU or PCIe ACS: disable those, or set "
                "iommu=pt.");
}

}  // namespace

std::vector<DeviceCheck> CheckDevices(const std::vector<Device>& devices) {
  std::vector<DeviceCheck> results;
  std::vector<Subject> sound;
  for (Device device : devices) {
    if (!device.is_cuda()) continue;
    absl::StatusOr<Subject> subject = CheckKernel(device);
    results.push_back({device.ToString(), subject.status()});
    if (subject.ok()) sound.push_back(*std::move(subject));
  }
  for (Subject& from : sound) {
    for (Subject& to : sound) {
      if (&from == &to) continue;
      results.push_back(
          {absl::StrCat(from.context.device(), " -> ", to.context.device()), CheckCopy(from, to)});
    }
  }
  return results;
}

}  // namespace keel
