#include "benchmarks/workloads/sharded.h"

int main(int argc, char** argv) {
  return keel::benchmarks::Main(argc, argv, keel::benchmarks::ShardedHooks());
}
