#include "kernels/common/multiply.h"

#include <algorithm>

#include "guards/internal/context_state.h"
#include "guards/status_macros.h"
#include "kernels/common/cpu/product.h"
#include "kernels/common/cuda/cublas.h"
#include "kernels/common/layout.h"

namespace keel::internal {
namespace {

// BLAS wants a pitch no shorter than a row, even where there is only one.
TensorView WithPlainStrides(TensorView matrix) {
  const int along = SuitsProducts(matrix, true) ? 1 : 0;
  matrix.strides[along] = 1;
  if (matrix.shape[1 - along] == 1) matrix.strides[1 - along] = matrix.shape[along];
  return matrix;
}

}  // namespace

bool SuitsProducts(const TensorView& matrix, bool rows) {
  const auto contiguous = [&](int along) {
    const int64_t pitch = matrix.strides[1 - along];
    return (matrix.strides[along] == 1 || matrix.shape[along] == 1) &&
           (matrix.shape[1 - along] == 1 ||
            (pitch >= matrix.shape[along] && pitch <= kMaxProductExtent));
  };
  return contiguous(1) || (!rows && contiguous(0));
}

int64_t ProductWorkspaceBytes(const Context& context, DType dtype) {
  if (!context.device().is_cuda())
    return context.threads() * kPackedElements * SizeOf(AccumulatorOf(dtype));
  return context.state().multiply ? 0 : kCublasWorkspaceBytes;
}

absl::Status Multiply(Operation& op, const MatrixProduct& product) {
  const auto& [out, left, right, alpha, beta] = product;
  if (out.size() == 0 || left.size() == 0)
    return beta == 0 ? FillWithZeros(op, out) : absl::OkStatus();
  const MatrixProduct plain{WithPlainStrides(out), WithPlainStrides(left), WithPlainStrides(right),
                            alpha, beta};
  const MultiplyMatrices& callers = op.context().state().multiply;
  if (callers && (op.device().is_cuda() || (left.dtype == out.dtype && right.dtype == out.dtype)))
    return op.Annotate(callers(plain, op.context().stream()));
  return Dispatch(op, [&](auto backend) { return Multiply(backend, op, plain); });
}

absl::Status Multiply(OnCpu, Operation& op, const MatrixProduct& product) {
  const int64_t rows = product.out.shape[0], columns = product.out.shape[1];
  const int64_t across = CeilDiv(columns, kPackedColumns), threads = op.pool().threads();
  // Tasks that share columns each pack them, so rows are split only as far as the threads need.
  const int64_t parts =
      across >= 4 * threads || rows * columns * product.left.shape[1] < 1 << 20 ? 1 : threads;
  const int64_t height = RoundUp(CeilDiv(rows, parts), kPanelRows), down = CeilDiv(rows, height);
  Workspace workspace(op.context());
  KEEL_ASSIGN_OR_RETURN(const TensorView packed,
                        workspace.Allocate(product.out.dtype, {threads, kPackedElements}));
  return op.ForRanges(across * down, 1, [&](int64_t task, int64_t, int worker) {
    const int64_t row = task % down * height;
    MultiplyBlock(product, row, std::min(row + height, rows), task / down * kPackedColumns,
                  packed.Slice(0, worker, worker + 1).data);
  });
}

}  // namespace keel::internal
