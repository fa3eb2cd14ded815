// Runs a test's CUDA code on four simulated GPUs, with no driver. Declare the test with
// `simulated_gpu_test` from testing/defs.bzl and write ordinary CUDA code. Use cuda:1, since code
// that forgets to select its device works on cuda:0.
//
// An access to another GPU's memory, an overrun, an uninitialised read, a race or a divergent
// barrier is a violation. It also gives that GPU a sticky error. When the program exits, work that
// is still queued runs, and any violation is printed and fails the test.
//
// Include this header only to shape the machine, or to take violations yourself. With GoogleTest,
// this blames the test that caused one, and clears the error for the next:
//
//   void TearDown() override { EXPECT_THAT(keel::sim::TakeViolations(), IsEmpty()); }

#ifndef KEEL_TESTING_SIMULATED_GPUS_H_
#define KEEL_TESTING_SIMULATED_GPUS_H_

#include "tests/sim/sim.h"  // IWYU pragma: export

#endif  // KEEL_TESTING_SIMULATED_GPUS_H_
