#include "benchmarks/harness/simulated.h"

int main(int argc, char** argv) {
  return keel::benchmarks::Main(argc, argv, keel::benchmarks::Simulated());
}
