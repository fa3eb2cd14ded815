// The sharded operations as workloads. The whole batch is the same for every number of GPUs.

#ifndef KEEL_BENCHMARKS_WORKLOADS_SHARDED_H_
#define KEEL_BENCHMARKS_WORKLOADS_SHARDED_H_

#include "benchmarks/harness/runner.h"

namespace keel::benchmarks {

Hooks ShardedHooks();

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_WORKLOADS_SHARDED_H_
