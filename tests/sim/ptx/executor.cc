#include "tests/sim/ptx/executor.h"

#include <algorithm>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"

namespace keel::sim {
namespace {

// Lanes that diverge become separate paths. The one earliest in the code runs first, so paths meet
// again where the code does; one that needs absent lanes waits for them.
class Scheduler {
 public:
  static constexpr int kExited = -1;

  Scheduler(Block& block, const Program& program, int index)
      : warp_(block, program, index), code_(program.code) {}

  void Start(const Geometry& geometry, int64_t block) {
    Lanes<uint32_t> special[kSpecials];
    for (int lane = 0; lane < 32; ++lane) {
      int64_t thread = warp_.thread(lane), rest = block;
      for (int axis = 0; axis < 3; ++axis) {
        special[kTidX + axis][lane] = thread % geometry.block[axis];
        special[kNtidX + axis][lane] = geometry.block[axis];
        special[kCtaidX + axis][lane] = rest % geometry.grid[axis];
        special[kNctaidX + axis][lane] = geometry.grid[axis];
        thread /= geometry.block[axis];
        rest /= geometry.grid[axis];
      }
      special[kLane][lane] = lane;
      special[kMaskGe][lane] = ~(special[kMaskLt][lane] = (1U << lane) - 1);
      special[kMaskGt][lane] = ~(special[kMaskLe][lane] = (2U << lane) - 1);
    }
    warp_.mask = kAllLanes;
    for (int s = 0; s < kSpecials; ++s) warp_.Write({32 * s}, special[s]);
    alive_ = kAllLanes >> std::max(0, 32 - (geometry.threads() - warp_.thread(0)));
    paths_ = {{0, alive_}};
    warp_.copies.clear();
    executed_ = 0;
  }

  // Returns the barrier's place in the code, or kExited.
  int RunToBarrier() {
    while (!paths_.empty()) {
      auto next = std::ranges::find(paths_, false, &Path::waiting);
      if (next == paths_.end()) {
        ReleaseWarpSyncs();
        continue;
      }
      const Path path = *next;
      next = paths_.erase(next);
      Block& block = warp_.block;
      const int64_t before = block.counts.warp_instructions;
      const bool at_barrier =
          Run(path, next == paths_.end() ? std::numeric_limits<int>::max() : next->pc);
      executed_ += block.counts.warp_instructions - before;
      block.longest_warp = std::max(block.longest_warp, executed_);
      if (at_barrier) return pc_;
    }
    return kExited;
  }

  // For a barrier that also computes the `or` of a predicate over the block.
  bool Votes() const {
    return !paths_.empty() && (warp_.Predicate(code_[pc_].in[0]) & alive_) != 0;
  }
  void SetVerdict(bool verdict) {
    if (!paths_.empty()) warp_.SetPredicate(code_[pc_].out[0], verdict ? kAllLanes : 0);
  }

  std::string_view current() const { return code_[pc_].text; }

 private:
  struct Path {
    int pc;
    uint32_t lanes;
    bool waiting = false;
  };

  void Park(Path path) {
    if (path.lanes == 0) return;
    const auto at = std::ranges::lower_bound(paths_, path.pc, {}, &Path::pc);
    if (at != paths_.end() && at->pc == path.pc) {
      *at = {path.pc, at->lanes | path.lanes};
    } else {
      paths_.insert(at, path);
    }
  }

  // __syncwarp() is the one collective whose lanes may be at different places in the code.
  void ReleaseWarpSyncs() {
    for (Path& path : paths_) {
      pc_ = path.pc;
      if (code_[pc_].flow != Flow::kWarpSync)
        throw Violation{"divergent barrier or warp collective"};
      path = {path.pc + 1, path.lanes};
    }
    warp_.block.barriers.SyncWarp(warp_.index);
  }

  uint32_t Needed(const Instruction& instruction) const {
    if (!instruction.members) return alive_;
    const Lanes<uint32_t> members = warp_.Read<uint32_t>(instruction.members);
    uint32_t needed = 0;
    ForLanes(warp_.mask, [&](int lane) {
      if ((members[lane] >> lane & 1) == 0)
        throw Violation{"a lane is missing from its own member mask"};
      needed |= members[lane];
    });
    return needed & alive_;
  }

  // Runs until `rejoin`, where another path is, or a change of lanes. True at a block barrier.
  bool Run(Path path, int rejoin) {
    Counts& counts = warp_.block.counts;
    const int width = std::popcount(path.lanes);
    for (pc_ = path.pc; pc_ < rejoin; ++pc_) {
      const Instruction& instruction = code_[pc_];
      const uint32_t mask =
          instruction.guard ? path.lanes & warp_.Predicate(instruction.guard) : path.lanes;
      warp_.mask = mask;
      if (mask != 0 && instruction.flow != Flow::kPlain && instruction.flow < Flow::kBranch &&
          (Needed(instruction) & ~path.lanes) != 0) {
        Park({pc_, path.lanes, true});
        return false;
      }
      ++warp_.block.executions[pc_];
      ++counts.warp_instructions;
      counts.thread_instructions += width;
      if (mask == 0) continue;
      if (instruction.flow < Flow::kBarrier) {
        instruction.run(warp_, instruction);
        if (instruction.is_fma) counts.fmas += std::popcount(mask);
        if (instruction.is_special) counts.special_functions += std::popcount(mask);
      } else if (instruction.flow == Flow::kBarrier) {
        Park({pc_ + 1, path.lanes});
        return true;
      } else if (instruction.flow == Flow::kBranch && mask == path.lanes && paths_.empty()) {
        pc_ = instruction.option - 1;
      } else {
        Leave(instruction, mask);
        Park({pc_ + 1, path.lanes & ~mask});
        return false;
      }
    }
    Park({pc_, path.lanes});
    return false;
  }

  void Leave(const Instruction& instruction, uint32_t lanes) {
    if (instruction.flow == Flow::kBranch) return Park({instruction.option, lanes});
    alive_ &= ~lanes;  // Nobody waits for a lane that has exited.
    for (Path& path : paths_) path.waiting = false;
  }

  Warp warp_;
  const std::vector<Instruction>& code_;
  std::vector<Path> paths_;  // By pc.
  uint32_t alive_ = 0;
  int pc_ = 0;
  int64_t executed_ = 0;
};

}  // namespace

int64_t Execute(const Program& program, const Geometry& geometry, const BlockFilter& keep,
                Block& block) {
  std::vector<Scheduler> warps;
  warps.reserve(32);
  for (int i = 0; i * 32 < geometry.threads(); ++i) warps.emplace_back(block, program, i);
  const bool foreign =
      absl::StartsWith(program.name, "_ZN3cub") || absl::StartsWith(program.name, "_ZN7cutlass");
  block.executions.assign(program.code.size(), 0);
  int64_t run = 0;
  for (int64_t index = 0; index < geometry.blocks(); ++index) {
    if (keep && !keep(program.name, index, geometry.blocks())) continue;
    ++run;
    block.barriers.StartBlock();
    block.shared.Reset(geometry.shared_bytes, foreign);
    block.sectors_read.clear();
    block.sectors_written.clear();
    for (Scheduler& warp : warps) warp.Start(geometry, index);
    for (int barrier = 0; barrier != Scheduler::kExited; block.barriers.SyncBlock()) {
      barrier = Scheduler::kExited;
      for (Scheduler& warp : warps) {
        try {
          const int reached = warp.RunToBarrier();
          if (reached == Scheduler::kExited) continue;
          if (barrier != Scheduler::kExited && barrier != reached)
            throw Violation{"divergent barrier"};
          barrier = reached;
        } catch (const Violation& violation) {
          throw Violation{absl::StrFormat("%s, in block %d of %s at `%s`", violation.message, index,
                                          program.name, warp.current())};
        }
      }
      if (barrier != Scheduler::kExited && !program.code[barrier].out.empty()) {
        const bool verdict = std::ranges::any_of(warps, &Scheduler::Votes);
        for (Scheduler& warp : warps) warp.SetVerdict(verdict);
      }
    }
  }
  return run;
}

}  // namespace keel::sim
