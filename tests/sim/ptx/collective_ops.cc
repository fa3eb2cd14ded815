// Instructions that several lanes execute together: barriers, shuffles, votes and matrix products.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/sim/ptx/access.h"
#include "tests/sim/ptx/decoder.h"
#include "tests/sim/ptx/narrow.h"

namespace keel::sim {
namespace {

using Handler = Instruction::Handler;

enum ShuffleMode : uint8_t { kUp, kDown, kButterfly, kIndex };

void Shuffle(Warp& warp, const Instruction& instruction) {
  const Lanes<uint32_t> values = warp.Read<uint32_t>(instruction.in[0]);
  const Lanes<int> b = warp.Read<int>(instruction.in[1]), c = warp.Read<int>(instruction.in[2]);
  Lanes<uint32_t> results;
  uint32_t in_range = 0;
  for (int lane = 0; lane < 32; ++lane) {
    const int step = b[lane] & 31, segment = c[lane] >> 8 & 31;
    const int bound = (lane & segment) | (c[lane] & 31 & ~segment);
    const int sources[] = {lane - step, lane + step, lane ^ step,
                           (lane & segment) | (step & ~segment)};
    int source = sources[instruction.option];
    if (instruction.option == kUp ? source >= bound : source <= bound) {
      in_range |= 1U << lane;
    } else {
      source = lane;
    }
    results[lane] = (warp.mask >> source & 1) != 0 ? values[source] : 0xFFEDCBA9;  // Undefined.
  }
  warp.Write(instruction.out[0], results);
  if (instruction.out.size() > 1) warp.SetPredicate(instruction.out[1], in_range);
}

enum VoteMode : uint8_t { kAll, kAny, kBallot };

void Vote(Warp& warp, const Instruction& instruction) {
  const uint32_t votes = warp.Predicate(instruction.in[0]);
  Lanes<uint32_t> ballots = warp.Read<uint32_t>(instruction.members);
  uint32_t verdicts = 0;
  for (int lane = 0; lane < 32; ++lane) {
    const uint32_t voters = ballots[lane] & warp.mask;
    ballots[lane] = voters & votes;
    verdicts |= uint32_t{instruction.option == kAll ? ballots[lane] == voters : ballots[lane] != 0}
                << lane;
  }
  instruction.option == kBallot ? warp.Write(instruction.out[0], ballots)
                                : warp.SetPredicate(instruction.out[0], verdicts);
}

void ReduceAdd(Warp& warp, const Instruction& instruction) {
  const Lanes<uint32_t> values = warp.Read<uint32_t>(instruction.in[0]);
  const Lanes<uint32_t> members = warp.Read<uint32_t>(instruction.members);
  Lanes<uint32_t> sums = {};
  ForLanes(warp.mask, [&](int lane) {
    ForLanes(members[lane] & warp.mask, [&](int other) { sums[lane] += values[other]; });
  });
  warp.Write(instruction.out[0], sums);
}

// Lanes 8 m to 8 m + 7 point at the rows of matrix m, each of eight 16-bit elements. Lane l gets
// elements 2 (l % 4) and the next of row l / 4, of the matrix or (with `option`) of its transpose.
void LoadMatrices(Warp& warp, const Instruction& instruction) {
  const size_t count = instruction.out.size();
  const Lanes<uint8_t*> rows =
      Access(warp, instruction.space, Addresses(warp, instruction.address, instruction.offset),
             kAllLanes >> (32 - 8 * count), 16, Use::kRead);
  for (size_t m = 0; m < count; ++m) {
    uint16_t matrix[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(matrix[row], rows[8 * m + row], 16);
    Lanes<uint32_t> values;
    for (int lane = 0; lane < 32; ++lane) {
      const int i = lane / 4, j = lane % 4 * 2;
      values[lane] = instruction.option != 0 ? matrix[j][i] | uint32_t{matrix[j + 1][i]} << 16
                                             : matrix[i][j] | uint32_t{matrix[i][j + 1]} << 16;
    }
    warp.Write(instruction.out[m], values);
  }
}

struct Tf32 {
  static float Decode(uint32_t bits) { return std::bit_cast<float>(bits & ~0x1FFFU); }
};

// m16n8k8 for tf32 and m16n8k16 for 16-bit formats, which share a layout in 32-bit words. The sum
// is truncated, as tensor cores truncate it, so that a kernel which ignores that bias fails here
// too.
template <typename Format, int kPerWord>
void MultiplyMatrices(Warp& warp, const Instruction& instruction) {
  constexpr int kDepth = 8 * kPerWord;
  double a[16][kDepth], b[kDepth][8];
  for (int r = 0; r < 6; ++r) {
    const Lanes<uint32_t> words = warp.Read<uint32_t>(instruction.in[r]);
    for (int lane = 0; lane < 32; ++lane) {
      for (int e = 0; e < kPerWord; ++e) {
        const int k = (lane % 4 + 4 * (r < 4 ? r / 2 : r - 4)) * kPerWord + e;
        (r < 4 ? a[lane / 4 + 8 * (r % 2)][k] : b[k][lane / 4]) =
            Format::Decode(words[lane] >> 16 * e);
      }
    }
  }
  double product[16][8] = {};
  for (int i = 0; i < 16; ++i) {
    for (int k = 0; k < kDepth; ++k) {
      for (int j = 0; j < 8; ++j) product[i][j] += a[i][k] * b[k][j];
    }
  }
  Lanes<float> sums[4];
  for (int r = 0; r < 4; ++r) {
    sums[r] = warp.Read<float>(instruction.in[6 + r]);
    for (int lane = 0; lane < 32; ++lane) {
      const double exact = sums[r][lane] + product[lane / 4 + 8 * (r / 2)][lane % 4 * 2 + r % 2];
      const auto nearest = static_cast<float>(exact);
      const bool too_far = std::abs(nearest) > std::abs(exact) && std::isfinite(nearest);
      sums[r][lane] = std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - too_far);
    }
  }
  for (int r = 0; r < 4; ++r) warp.Write(instruction.out[r], sums[r]);
  ++warp.block.counts.tensor_instructions;
}

Handler DecodeMma(Statement& s, Instruction& instruction) {
  const std::string_view shape = s.TakeAny({"m16n8k8", "m16n8k16"});
  if (!s.Take("row") || !s.Take("col") || !s.Take("f32") || !s.Take("f32")) return nullptr;
  const std::string_view type = s.TakeType();
  if (!s.Take(type)) return nullptr;
  instruction.out = s.List(0);
  for (size_t i = 1; i < 4; ++i) std::ranges::copy(s.List(i), std::back_inserter(instruction.in));
  if (type == "tf32") return shape == "m16n8k8" ? MultiplyMatrices<Tf32, 1> : nullptr;
  if (shape != "m16n8k16") return nullptr;
  return type == "f16" ? MultiplyMatrices<F16, 2> : MultiplyMatrices<Bf16, 2>;
}

Handler DecodeSynchronous(Statement& s, Instruction& instruction) {
  const std::string_view op = s.opcode();
  if (op == "bar" || op == "barrier") {
    const bool warp_only = s.Take("warp");
    instruction.flow = warp_only ? Flow::kWarpSync : Flow::kBarrier;
    if (warp_only) instruction.members = s.At(0);
    if (s.operands() != 1) return nullptr;
    return [](Warp& warp, const Instruction&) { warp.block.barriers.SyncWarp(warp.index); };
  }
  instruction.flow = Flow::kCollective;
  if (op == "mma" && s.Take("aligned")) return DecodeMma(s, instruction);
  if (op == "ldmatrix" && s.Take("aligned") && s.Take("m8n8") && s.Take("b16")) {
    s.TakeAny({"x1", "x2", "x4"});
    instruction.option = s.Take("trans");
    instruction.space = s.TakeSpace();
    instruction.out = s.List(0);
    instruction.address = s.Address(1, instruction.offset);
    return LoadMatrices;
  }
  s.TakeAny({"b32", "u32", "s32", "pred"});
  s.BindAll(instruction);
  instruction.members = instruction.in.back();
  if (op == "shfl") {
    instruction.option = s.Take("up")     ? kUp
                         : s.Take("down") ? kDown
                         : s.Take("bfly") ? kButterfly
                                          : kIndex;
    s.Take("idx");
    return Shuffle;
  }
  if (op == "vote") {
    instruction.option = s.Take("all") ? kAll : s.Take("any") ? kAny : kBallot;
    s.Take("ballot");
    return Vote;
  }
  return op == "redux" && s.Take("add") ? ReduceAdd : nullptr;
}

}  // namespace

void DecodeCollective(Statement& s, Instruction& instruction) {
  if (s.Take("sync")) instruction.run = DecodeSynchronous(s, instruction);
  if (s.opcode() == "bar" && s.Take("red") && s.Take("or") && s.Take("pred")) {
    // The scheduler combines the predicates, since that takes every warp.
    instruction.flow = Flow::kBarrier;
    instruction.out = {s.At(0)};
    instruction.in = {s.At(2)};
    instruction.run = [](Warp&, const Instruction&) {};
  }
}

}  // namespace keel::sim
