// A test double of the few NCCL calls that Keel makes, on simulated GPUs. Link it and call NCCL.
//
// It enforces NCCL's rules: a thread that drives several ranks must use a group, and all ranks must
// make the same collectives in the same order, with the same counts, types and roots. A collective
// runs only once every rank's stream has reached it. Ending a communicator waits for the graphs
// that captured it to be destroyed.

#ifndef KEEL_TESTS_SIM_NCCL_DOUBLE_H_
#define KEEL_TESTS_SIM_NCCL_DOUBLE_H_

#include <cstdint>

namespace keel::sim {

// The size of the calls made for that GPU since the last time: of an all-gather's result, and of
// the one buffer of any other call.
int64_t TakeNcclBytes(int gpu);

}  // namespace keel::sim

#endif  // KEEL_TESTS_SIM_NCCL_DOUBLE_H_
