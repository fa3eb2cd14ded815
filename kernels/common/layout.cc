#include "kernels/common/layout.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <vector>

#include "guards/status_macros.h"
#include "kernels/common/copy_plan.h"
#include "kernels/common/dispatch.h"

namespace keel::internal {
namespace {

using Axis = CopyPlan::Axis;

// The axes longer than 1, the destination's fastest first, with neighbours merged where both allow.
std::vector<Axis> MergeAxes(const TensorView& to, const TensorView& from) {
  std::vector<Axis> axes, merged;
  for (int i = 0; i < to.rank(); ++i) {
    if (to.shape[i] > 1) axes.push_back({to.shape[i], to.strides[i], from.strides[i]});
  }
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.to); });
  for (const Axis& axis : axes) {
    if (!merged.empty() && axis.to == merged.back().to * merged.back().extent &&
        axis.from == merged.back().from * merged.back().extent) {
      merged.back().extent *= axis.extent;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

CopyPlan PlanCopy(void* to, const void* from, std::vector<Axis> axes) {
  if (axes.size() < 2) axes.resize(2);
  const auto fastest = std::min_element(
      axes.begin() + 1, axes.end(),
      [](const Axis& a, const Axis& b) { return std::abs(a.from) < std::abs(b.from); });
  CopyPlan plan{.to = to, .from = from, .columns = axes[0], .rows = *fastest};
  plan.transposes = plan.rows.extent > 1 && plan.rows.from != 0 &&
                    std::abs(plan.rows.from) < std::abs(plan.columns.from);
  const auto rows = static_cast<int>(std::bit_ceil<uint64_t>(Min<int64_t>(plan.rows.extent, 32)));
  const int widest = CopyPlan::kTileElements / (plan.transposes ? rows : 1);
  plan.tile_columns = static_cast<int>(
      std::bit_ceil<uint64_t>(std::clamp<int64_t>(plan.columns.extent, 2, widest)));
  axes.erase(fastest);
  plan.batch_axes =
      static_cast<int>(std::copy(axes.begin() + 1, axes.end(), plan.batch) - plan.batch);
  return plan;
}

template <typename To, typename From>
void CopyTile(const CopyPlan& plan, const CopyPlan::Tile& tile) {
  const int64_t to_step = plan.columns.to, from_step = plan.columns.from;
  for (int row = 0; row < tile.rows; ++row) {
    To* __restrict to = static_cast<To*>(plan.to) + tile.to + row * plan.rows.to;
    const From* __restrict from =
        static_cast<const From*>(plan.from) + tile.from + row * plan.rows.from;
    for (int i = 0; i < tile.columns; ++i)
      to[i * to_step] = ConvertElement<To>(from[i * from_step]);
  }
}

absl::Status Copy(OnCpu, Operation& op, const CopyPlan& plan, DType to, DType from) {
  const auto copy = WithConversion(
      to, from, []<typename To, typename From>(To, From) { return &CopyTile<To, From>; });
  return op.ForRanges(plan.tiles(), 32, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) copy(plan, plan.Locate(i));
  });
}

[[maybe_unused]] inline absl::Status Copy(OnCuda, Operation& op, const CopyPlan& plan, DType to,
                                          DType from) {
  return op.Launch(GetCopyKernel(to, from), {plan.tiles(), kCopyThreads}, plan);
}

}  // namespace

std::optional<int64_t> MergedStride(const TensorView& view, int begin, int end) {
  int64_t stride = 1, count = 1;
  for (int i = end; i-- > begin;) {
    if (view.shape[i] == 1) continue;
    if (count == 1) stride = view.strides[i];
    if (view.strides[i] != stride * count && view.size() > 0) return std::nullopt;
    count *= view.shape[i];
  }
  return stride;
}

absl::Status Convert(Operation& op, const TensorView& to, const TensorView& from) {
  if (to.size() == 0 || to.data == from.data) return absl::OkStatus();
  std::vector<Axis> axes = MergeAxes(to, from);
  if (axes.size() > CopyPlan::kMaxBatchAxes + 2) {
    const int axis = static_cast<int>(
        std::ranges::find_if(to.shape, [](int64_t n) { return n > 1; }) - to.shape.begin());
    for (int64_t i = 0; i < to.shape[axis]; ++i) {
      KEEL_RETURN_IF_ERROR(Convert(op, to.Slice(axis, i, i + 1), from.Slice(axis, i, i + 1)));
    }
    return absl::OkStatus();
  }
  const CopyPlan plan = PlanCopy(to.data, from.data, std::move(axes));
  return Dispatch(op, [&](auto backend) { return Copy(backend, op, plan, to.dtype, from.dtype); });
}

absl::Status FillWithZeros(Operation& op, const TensorView& view) {
  if (view.size() == 0) return absl::OkStatus();
  if (const std::vector<Axis> axes = MergeAxes(view, view);
      axes.empty() || (axes.size() == 1 && axes[0].to == 1)) {
    return op.Zero(view.data, DenseBytes(view.dtype, view.shape));
  }
  KEEL_ASSIGN_OR_RETURN(const TensorView zero, op.Scratch(view.dtype, {}));
  KEEL_RETURN_IF_ERROR(op.Zero(zero.data, SizeOf(view.dtype)));
  return Convert(op, view, {zero.data, view.dtype, view.shape, Dims(view.rank(), 0), view.device});
}

absl::StatusOr<TensorView> DenseOutput(Operation& op, const TensorView& view, DType dtype) {
  if (!view.present() || (view.dense() && view.dtype == dtype)) return view;
  return op.Scratch(dtype, view.shape);
}

absl::StatusOr<TensorView> DenseInput(Operation& op, const TensorView& view, DType dtype) {
  if (!view.present()) return view;
  KEEL_ASSIGN_OR_RETURN(TensorView dense, DenseOutput(op, view, dtype));
  KEEL_RETURN_IF_ERROR(Convert(op, dense, view));
  return dense;
}

absl::StatusOr<TensorView> FlatOutput(Operation& op, const TensorView& view) {
  if (MergedStride(view, 0, view.rank())) return view;
  return op.Scratch(view.dtype, view.shape);
}

absl::StatusOr<AnyArray> FlatInput(Operation& op, const TensorView& view) {
  if (view.rank() <= 1) return AsArray(view);
  KEEL_ASSIGN_OR_RETURN(const TensorView flat, FlatOutput(op, view));
  KEEL_RETURN_IF_ERROR(Convert(op, flat, view));
  return AsArray(flat);
}

AnyArray AsArray(const TensorView& flat) {
  return {flat.data, MergedStride(flat, 0, flat.rank()).value_or(1), flat.dtype};
}

}  // namespace keel::internal
