#include "benchmarks/harness/files.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"

namespace keel::benchmarks {

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  std::error_code error;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
  if (error) return absl::ErrnoToStatus(error.value(), path);
  const int64_t most = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 8;
  if (size > most) {
    return absl::ResourceExhaustedError(absl::StrCat(path, ": it has ", size,
                                                     " bytes; this machine's memory allows ", most,
                                                     ". Use a part of it."));
  }
  std::string bytes(size, 0);
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), size))
    return absl::ErrnoToStatus(errno, path);
  return bytes;
}

absl::Status WriteFile(const std::string& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  return file << text << std::flush ? absl::OkStatus() : absl::ErrnoToStatus(errno, path);
}

bool Replaceable(const std::string& path, const std::string& keep) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  return !fs::exists(status) || (fs::is_regular_file(status) && !fs::equivalent(path, keep, error));
}

absl::Status CheckWritable(const std::string& path) {
  const bool existed = access(path.c_str(), F_OK) == 0;
  if (!std::ofstream(path, std::ios::app)) return absl::ErrnoToStatus(errno, path);
  if (!existed) unlink(path.c_str());
  return absl::OkStatus();
}

}  // namespace keel::benchmarks
