#include "guards/inventory.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "guards/internal/cuda/platform.h"
#include "guards/internal/nvml.h"
#include "guards/status_macros.h"

namespace keel {
namespace {

// "3 GPUs are visible, as cuda:0 to cuda:2 (CUDA_VISIBLE_DEVICES=1,2,3)."
std::string Visible(size_t count) {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  return absl::StrCat(count == 0 ? "No GPU is visible"
                      : count == 1
                          ? "1 GPU is visible, as cuda:0"
                          : absl::StrCat(count, " GPUs are visible, as cuda:0 to cuda:", count - 1),
                      variable == nullptr ? ""
                      : *variable == 0    ? " (CUDA_VISIBLE_DEVICES is set and empty)"
                                          : absl::StrCat(" (CUDA_VISIBLE_DEVICES=", variable, ")"),
                      ".");
}

// The PCI id as CUDA prints it, or "" if `item` is not one. nvidia-smi prints a longer domain and
// lspci none.
std::string CanonicalPciId(const std::string& item) {
  const std::vector<std::string_view> parts = absl::StrSplit(item, absl::ByAnyChar(":."));
  if (!absl::StrContains(item, '.') || parts.size() < 3 || parts.size() > 4) return "";
  uint32_t fields[4] = {};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!absl::SimpleHexAtoi(parts[i], &fields[4 - parts.size() + i])) return "";
  }
  return absl::StrFormat("%04x:%02x:%02x.%x", fields[0], fields[1], fields[2], fields[3]);
}

template <typename Predicate>
absl::StatusOr<std::vector<Device>> Matching(std::string_view item, bool unique,
                                             Predicate matches) {
  KEEL_ASSIGN_OR_RETURN(const std::vector<GpuInfo> gpus, ListGpus());
  std::vector<Device> found;
  for (const GpuInfo& gpu : gpus) {
    if (matches(gpu)) found.push_back(Device::Cuda(gpu.ordinal));
  }
  if (found.empty()) {
    const bool blind = item.starts_with("smi:") && !gpus.empty() && !gpus[0].smi_index;
    return absl::NotFoundError(absl::StrCat(
        "'", item, "' matches no visible GPU. ", Visible(gpus.size()),
        blind ? " nvidia-smi's numbers need NVML, which is not installed: use a UUID or PCI id."
              : ""));
  }
  if (unique && found.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", item, "' matches ", found.size(), " GPUs; give a whole UUID."));
  }
  return found;
}

absl::StatusOr<std::vector<Device>> ParseItem(const std::string& item) {
  if (item == "cpu") return std::vector{Device::Cpu()};
  if (item == "all") return Matching(item, false, [](const GpuInfo&) { return true; });
  if (item.starts_with("gpu-") || item.starts_with("mig-")) {
    return Matching(item, true,
                    [&](const GpuInfo& gpu) { return absl::StartsWithIgnoreCase(gpu.uuid, item); });
  }
  if (const std::string id = CanonicalPciId(item); !id.empty()) {
    return Matching(item, true, [&](const GpuInfo& gpu) { return gpu.pci_id == id; });
  }
  int number = 0;
  if (item.starts_with("smi:") && absl::SimpleAtoi(item.substr(4), &number)) {
    return Matching(item, true, [&](const GpuInfo& gpu) { return gpu.smi_index == number; });
  }
  if (absl::SimpleAtoi(absl::StripPrefix(item, "cuda:"), &number)) {
    KEEL_RETURN_IF_ERROR(CheckVisible(Device::Cuda(number)));
    return std::vector{Device::Cuda(number)};
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "'", item, "' is not a device; expected cpu, all, 1, cuda:1, smi:3, a UUID or a PCI id."));
}

}  // namespace

absl::StatusOr<std::vector<GpuInfo>> ListGpus() {
  KEEL_ASSIGN_OR_RETURN(const int count, internal::CountGpus());
  std::vector<GpuInfo> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    KEEL_ASSIGN_OR_RETURN(GpuInfo gpu, internal::DescribeGpu(ordinal, count));
    internal::IdentifyWithNvml(gpu);
    gpus.push_back(std::move(gpu));
  }
  return gpus;
}

absl::Status CheckVisible(Device device) {
  if (!device.is_cuda()) return absl::OkStatus();
  KEEL_ASSIGN_OR_RETURN(const int count, internal::CountGpus());
  if (device.ordinal() >= 0 && device.ordinal() < count) return absl::OkStatus();
  std::string text = absl::StrCat(device, " does not exist. ", Visible(count));
  for (const GpuInfo& gpu : ListGpus().value_or(std::vector<GpuInfo>())) {
    if (gpu.smi_index != device.ordinal()) continue;
    absl::StrAppendFormat(&text, " nvidia-smi's GPU %d is cuda:%d; ask for that, or for smi:%d.",
                          device.ordinal(), gpu.ordinal, device.ordinal());
  }
  return absl::NotFoundError(text);
}

absl::StatusOr<std::vector<Device>> ParseDevices(std::string_view text) {
  std::vector<Device> devices;
  for (std::string_view piece : absl::StrSplit(text, ',')) {
    std::string item = absl::AsciiStrToLower(absl::StripAsciiWhitespace(piece));
    // Spaces go, except between digits: "1 2" must not become GPU 12.
    for (size_t i = item.size(); i-- > 1;) {
      if (absl::ascii_isspace(item[i]) &&
          !(absl::ascii_isdigit(item[i - 1]) && absl::ascii_isdigit(item[i + 1]))) {
        item.erase(i, 1);
      }
    }
    KEEL_ASSIGN_OR_RETURN(const std::vector<Device> found, ParseItem(item));
    for (Device device : found) {
      if (std::ranges::count(devices, device) > 0) {
        return absl::InvalidArgumentError(absl::StrCat("'", text, "' names ", device, " twice."));
      }
      devices.push_back(device);
    }
  }
  return devices;
}

absl::StatusOr<Device> ParseDevice(std::string_view text) {
  KEEL_ASSIGN_OR_RETURN(const std::vector<Device> devices, ParseDevices(text));
  if (devices.size() == 1) return devices[0];
  return absl::InvalidArgumentError(
      absl::StrCat("'", text, "' names ", devices.size(), " devices; expected one."));
}

std::string ThrottleReasons(const GpuInfo& gpu) { return internal::NvmlThrottleReasons(gpu); }

}  // namespace keel
