#include "halve.h"

#include <cstdint>
#include <iostream>

#include "absl/status/status.h"
#include "guards/buffer.h"
#include "guards/copy.h"
#include "guards/operation.h"
#include "guards/status_macros.h"

using keel::Buffer, keel::DType;

absl::Status HalvesOnTheSecondGpu() {
  static constexpr keel::FaultKind kIds = {"ids", {"ids"}};
  float host_values[3] = {2, 4, 6};
  const int64_t host_ids[2] = {2, 0};
  KEEL_ASSIGN_OR_RETURN(keel::Context ctx, keel::Context::Create(keel::Device::Cuda(1)));
  KEEL_ASSIGN_OR_RETURN(Buffer values, Buffer::Allocate(ctx.device(), DType::kF32, {3}));
  KEEL_ASSIGN_OR_RETURN(Buffer ids, Buffer::Allocate(ctx.device(), DType::kI64, {2}));
  KEEL_RETURN_IF_ERROR(keel::Upload(ctx, values, host_values));
  KEEL_RETURN_IF_ERROR(keel::Upload(ctx, ids, host_ids));
  {
    keel::Operation op(ctx, "halve");  // cuda:1 is current until this ends.
    KEEL_RETURN_IF_ERROR(op.Check({{"ids", ids}}, {{"values", values}}));
    const keel::FaultSink faults = op.Faults({&kIds, /*total=*/2, /*limits=*/{3}});
    KEEL_RETURN_IF_ERROR(op.Launch(GetHalveKernel(), {/*blocks=*/1, /*threads=*/2},
                                   values.view().as<float>(), ids.view().as<int64_t>(), faults));
  }
  KEEL_RETURN_IF_ERROR(keel::Download(ctx, host_values, values));
  const bool right = host_values[0] == 1 && host_values[1] == 4 && host_values[2] == 3;
  return right ? absl::OkStatus() : absl::DataLossError("a wrong result");
}

int main() {
  const absl::Status status = HalvesOnTheSecondGpu();
  std::cout << status << "\n";
  return status.ok() ? 0 : 1;
}
