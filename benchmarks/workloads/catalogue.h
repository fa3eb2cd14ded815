// The shapes that Keel is tuned for.

#ifndef KEEL_BENCHMARKS_WORKLOADS_CATALOGUE_H_
#define KEEL_BENCHMARKS_WORKLOADS_CATALOGUE_H_

#include <vector>

#include "benchmarks/workloads/families.h"

namespace keel::benchmarks {

// The headlines first. With `quick`, a few small shapes of each family.
std::vector<Workload> StandardWorkloads(bool quick);
// Whether it is one of those that the kernels are tuned for first.
bool IsHeadline(const Workload& workload);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_WORKLOADS_CATALOGUE_H_
