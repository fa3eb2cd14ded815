// Runs the benchmark program inside a test.

#ifndef KEEL_BENCHMARKS_TESTS_TESTING_H_
#define KEEL_BENCHMARKS_TESTS_TESTING_H_

#include <cstdlib>
#include <string>
#include <vector>

#include "benchmarks/harness/files.h"
#include "benchmarks/harness/runner.h"
#include "benchmarks/report/results.h"
#include "gtest/gtest.h"
#include "tests/support/assertions.h"

namespace keel::benchmarks {

inline std::string Temporary(const std::string& name) { return ::testing::TempDir() + name; }

// For EXPECT_EXIT, since flags can be parsed once in a process. Everything goes to stderr, and
// relative paths mean the temporary directory.
[[noreturn]] inline void RunMain(std::vector<std::string> arguments, const Hooks& hooks = {}) {
  setenv("BUILD_WORKING_DIRECTORY", ::testing::TempDir().c_str(), 1);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  arguments.insert(arguments.begin(), {"compare", "--json=out.json"});
  std::vector<char*> argv;
  argv.reserve(arguments.size());
  for (std::string& argument : arguments) argv.push_back(argument.data());
  const int code = Main(static_cast<int>(argv.size()), argv.data(), hooks);
  std::fflush(stdout);
  std::_Exit(code);
}

inline Results LastResults() {
  return testing::Must(FromJson(testing::Must(ReadFile(Temporary("out.json")))));
}

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_TESTS_TESTING_H_
