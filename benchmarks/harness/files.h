// Whole files. Errors start with the path.

#ifndef KEEL_BENCHMARKS_HARNESS_FILES_H_
#define KEEL_BENCHMARKS_HARNESS_FILES_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace keel::benchmarks {

// Refuses a file too large to work with in this machine's memory.
absl::StatusOr<std::string> ReadFile(const std::string& path);

absl::Status WriteFile(const std::string& path, std::string_view text);

// Whether `path` is absent, or a plain file other than `keep`.
bool Replaceable(const std::string& path, const std::string& keep);

// Finds out before a long run, and leaves an existing file as it is.
absl::Status CheckWritable(const std::string& path);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_HARNESS_FILES_H_
