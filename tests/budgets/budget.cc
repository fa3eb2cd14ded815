#include "tests/budgets/budget.h"

#include <cstdlib>
#include <fstream>
#include <numeric>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "gtest/gtest.h"

namespace keel::testing {
namespace {

void Judge(std::string_view work, std::string_view what, double value, double budget, bool met) {
  const std::string row = absl::StrFormat("| %s | %s | %.3g | ", work, what, budget);
  std::optional<double> listed;
  std::ifstream page("docs/budgets.md");
  for (std::string line; std::getline(page, line);) {
    if (line.starts_with(row)) listed = std::strtod(line.c_str() + row.size(), nullptr);
  }
  absl::PrintF("    %s: %.4g%s\n", what, value, met ? "" : ", MISSED");
  if (met) {
    EXPECT_FALSE(listed) << "now met, but listed as missed: " << row;
  } else {
    EXPECT_TRUE(listed && std::abs(value / *listed - 1) <= 0.05)
        << "missed, and not listed so: " << absl::StrFormat("%s%.3g |", row, value);
  }
}

}  // namespace

void AtLeast(std::string_view work, std::string_view what, double value, double budget) {
  Judge(work, what, value, budget, value >= budget);
}

void AtMost(std::string_view work, std::string_view what, double value, double budget) {
  Judge(work, what, value, budget, value <= budget);
}

std::vector<sim::LaunchRecord> Profile(Workbench& bench, std::string_view work,
                                       std::string_view main, int64_t sample,
                                       const std::function<absl::Status()>& call) {
  sim::SampleBlocks([=](const std::string& kernel, int64_t block, int64_t blocks) {
    // A step that shares no factor with the grid visits every kind of block.
    int64_t step = std::max<int64_t>(blocks / sample, 1);
    while (std::gcd(step, blocks) != 1) ++step;
    return absl::StrContains(kernel, main) && block % step == 0;
  });
  sim::RecordLaunches();
  EXPECT_OK(call());
  EXPECT_OK(bench.ctx().Synchronize());
  std::vector<sim::LaunchRecord> launches = sim::TakeLaunches();
  sim::SampleBlocks(nullptr);
  std::erase_if(launches, [](const sim::LaunchRecord& launch) { return launch.blocks_run == 0; });
  EXPECT_FALSE(launches.empty()) << "no kernel named " << main << " ran";
  for (const sim::LaunchRecord& launch : launches) {
    const sim::Counts& counts = launch.counts;
    const double wavefronts =
        static_cast<double>(counts.shared_wavefronts) /
        static_cast<double>(std::max<int64_t>(counts.ideal_shared_wavefronts, 1));
    absl::PrintF(
        "  %s: %d blocks of %d, %d B shared, %.3f wavefronts per ideal, %.3g warp instructions\n",
        main, launch.blocks, launch.threads, launch.shared_bytes, wavefronts,
        Whole(launch, counts.warp_instructions));
    for (const auto& [text, warps] : launch.profile) {
      if (warps > 0 && std::getenv("KEEL_PROFILE") != nullptr)
        absl::PrintF("%12.0f  %s\n", Whole(launch, warps), text);
    }
    AtLeast(work, "blocks", static_cast<double>(launch.blocks), kMultiprocessors);
    EXPECT_LE(wavefronts, 1.1);
    EXPECT_EQ(counts.local_accesses, 0);
  }
  return launches;
}

double Whole(const sim::LaunchRecord& launch, int64_t count) {
  return static_cast<double>(count) * static_cast<double>(launch.blocks) /
         static_cast<double>(launch.blocks_run);
}

void Report(std::string_view what, double value) { absl::PrintF("    %s: %.4g\n", what, value); }

}  // namespace keel::testing
