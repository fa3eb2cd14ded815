// The tuning sweep: workloads again, with other values of the numbers in the kernels' tuning.h.

#ifndef KEEL_BENCHMARKS_WORKLOADS_SWEEP_H_
#define KEEL_BENCHMARKS_WORKLOADS_SWEEP_H_

#include <vector>

#include "benchmarks/workloads/workload.h"

namespace keel::benchmarks {

// Each headline workload, or with `quick` each one, and after it "NAME number=value" for every
// candidate that bears on it. One number changes at a time.
std::vector<Workload> Sweep(const std::vector<Workload>& workloads, bool quick);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_WORKLOADS_SWEEP_H_
