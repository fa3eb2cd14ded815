#include "benchmarks/harness/runner.h"

int main(int argc, char** argv) { return keel::benchmarks::Main(argc, argv); }
