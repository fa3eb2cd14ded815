// The example in docs/cpp.md.

#ifndef KEEL_EXAMPLES_BAD_LABEL_H_
#define KEEL_EXAMPLES_BAD_LABEL_H_

#include <string_view>

#include "absl/status/status.h"

namespace example {

// One cross-entropy step on a batch with bad labels. Returns what Keel reports.
absl::Status StepWithBadLabels(std::string_view device_name);

}  // namespace example

#endif  // KEEL_EXAMPLES_BAD_LABEL_H_
