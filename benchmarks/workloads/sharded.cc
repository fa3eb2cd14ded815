#include "benchmarks/workloads/sharded.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "benchmarks/workloads/catalogue.h"
#include "distributed/sharded.h"
#include "guards/copy.h"
#include "guards/nccl.h"
#include "guards/status_macros.h"

namespace keel::benchmarks {
namespace {

// Rank r's part of `array` along axis 0 or 1.
Array Part(const Array& array, int axis, int rank, int ranks) {
  const int64_t extent = array.shape[axis], begin = extent * rank / ranks,
                end = extent * (rank + 1) / ranks;
  const int64_t outer = axis == 0 ? 1 : array.shape[0],
                inner = DenseBytes(DType::kU8, array.shape) / outer / extent;
  Array part{array.dtype, array.shape};
  part.shape[axis] = end - begin;
  for (int64_t row = 0; row < outer; ++row) {
    const auto append = [&](const auto& from, auto& to) {
      if (!from.empty())
        to.insert(to.end(), from.begin() + (row * extent + begin) * inner,
                  from.begin() + (row * extent + end) * inner);
    };
    append(array.reals, part.reals);
    append(array.integers, part.integers);
  }
  return part;
}

class OnGroup final : public Instance {
 public:
  OnGroup(const Workload& workload, const Expectation& expected, Group group)
      : workload_(workload),
        expected_(expected),
        group_(std::move(group)),
        axis_(Is("vocab_parallel")) {}

  absl::Status Load() {
    for (int r = 0; r < group_.size(); ++r) {
      Views &in = in_.emplace_back(), &out = out_.emplace_back();
      for (const Array& array : expected_.inputs) {
        // With the classes split, every rank has all labels.
        const bool whole = axis_ >= std::ssize(array.shape);
        KEEL_ASSIGN_OR_RETURN(
            buffers_.emplace_back(),
            ToDevice(group_.context(r), whole ? array : Part(array, axis_, r, group_.size()),
                     workload_.dtype));
        in.push_back(buffers_.back());
      }
      for (const Workload::Output& output : workload_.outputs) {
        const Dims shape = output.shape.empty() || Is("gather_shards")
                               ? output.shape
                               : Part({.shape = output.shape}, axis_, r, group_.size()).shape;
        KEEL_ASSIGN_OR_RETURN(
            buffers_.emplace_back(),
            Poisoned(group_.context(r), shape.empty() ? DType::kF32 : workload_.dtype, shape));
        out.push_back(buffers_.back());
      }
    }
    return absl::OkStatus();
  }

  Context& context() override { return group_.context(0); }
  bool capturable() const override { return false; }

  absl::Status Run() override {
    if (Is("gather_shards"))
      return GatherShards(group_, Each<TensorView>(in_, 0), Each<TensorView>(out_, 0));
    if (Is("contrastive"))
      return ShardedContrastiveLoss(group_, Each<PairLossInputs>(in_, 0, 1),
                                    Each<PairLossOutputs>(out_, 0, 1));
    if (Is("triplet"))
      return ShardedTripletMarginLoss(group_, Each<PairLossInputs>(in_, 0, 1),
                                      Each<PairLossOutputs>(out_, 0, 1));
    if (Is("cross_entropy")) {
      return (axis_ == 0 ? DataParallelCrossEntropy : VocabParallelCrossEntropy)(
          group_, Each<CrossEntropyInputs>(in_, 0, 1), Each<CrossEntropyOutputs>(out_, 0, 1), {});
    }
    if (Is("backward"))
      return ShardedGatherPairsBackward(group_, Each<IndexPairs>(in_, 1, 2),
                                        Each<TensorView>(in_, 0), Each<TensorView>(out_, 0));
    return ShardedGatherPairs(group_, Each<TensorView>(in_, 0), Each<IndexPairs>(in_, 1, 2),
                              Each<TensorView>(out_, 0));
  }

  absl::StatusOr<double> Verify() override {
    KEEL_RETURN_IF_ERROR(group_.Synchronize());
    for (int r = 0; r < group_.size(); ++r) {
      for (size_t i = 0; i < out_[r].size(); ++i) {
        KEEL_ASSIGN_OR_RETURN(const std::vector<double> got,
                              FromDevice(group_.context(r), out_[r][i]));
        const Dims& shape = workload_.outputs[i].shape;
        const std::vector<double>& all = expected_.outputs[i];
        KEEL_RETURN_IF_ERROR(
            CheckOutput(workload_, i, got,
                        out_[r][i].shape == shape
                            ? all
                            : Part({DType::kF64, shape, all}, axis_, r, group_.size()).reals));
      }
    }
    return 0;
  }

 private:
  bool Is(std::string_view word) const { return absl::StrContains(workload_.name, word); }

  template <typename T, typename... Indices>
  static PerMember<T> Each(const std::vector<Views>& views, Indices... indices) {
    PerMember<T> all;
    for (const Views& own : views) all.push_back(T{own[indices]...});
    return all;
  }

  const Workload& workload_;
  const Expectation& expected_;
  Group group_;
  const int axis_;
  std::vector<Buffer> buffers_;
  std::vector<Views> in_, out_;
};

std::vector<Workload> ShardedWorkloads(bool quick) {
  std::vector<Workload> all;
  for (const char* kind : {"/data_parallel_", "/vocab_parallel_"}) {
    Workload& workload = all.emplace_back(CrossEntropyWorkload(
        DType::kBF16, quick ? Dims{30, 2003} : Dims{1024, 50257}, 1, Pass::kBoth));
    workload.name.replace(workload.name.find('/'), 1, kind);
  }
  for (const bool second : {false, true}) {
    all.push_back(
        PairLossWorkload(DType::kF32, quick ? 128 : 4096, quick ? 32 : 128, second, true));
    all.push_back(GatherWorkload(DType::kF32, quick ? 100 : 4096, quick ? 1000 : 1 << 22, second));
  }
  const Dims shape = {quick ? 100 : 65536, 128};
  all.push_back(
      {.name = absl::StrCat("pair_gather/gather_shards_", shape[0], "x", shape[1], "/forward/f32"),
       .dtype = DType::kF32,
       .inputs = [=] { return std::vector{RandomNormal(DType::kF32, shape, 1)}; },
       .outputs = {{shape}},
       .run = [](Context& c, const Views& in,
                 const Views& out) { return Copy(c, out[0], c, in[0]); },
       .bytes = static_cast<double>(DenseBytes(DType::kF32, shape))});
  return all;
}

}  // namespace

Hooks ShardedHooks() {
  return {.sharded_workloads = ShardedWorkloads,
          .on_group =
              [](const Workload& workload, const Expectation& expected,
                 const std::vector<Device>& devices) -> absl::StatusOr<std::unique_ptr<Instance>> {
            KEEL_ASSIGN_OR_RETURN(Group group, CreateNcclGroup(devices));
            auto instance = std::make_unique<OnGroup>(workload, expected, std::move(group));
            KEEL_RETURN_IF_ERROR(instance->Load());
            return instance;
          }};
}

}  // namespace keel::benchmarks
