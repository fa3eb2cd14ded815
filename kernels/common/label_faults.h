// The wording of a bad label's report.

#ifndef KEEL_KERNELS_COMMON_LABEL_FAULTS_H_
#define KEEL_KERNELS_COMMON_LABEL_FAULTS_H_

#include <cstdint>

#include "guards/fault_sink.h"
#include "guards/tensor_view.h"

namespace keel::internal {

FaultSite LabelSite(const TensorView& labels, int64_t classes, int64_t ignore_index);

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_LABEL_FAULTS_H_
