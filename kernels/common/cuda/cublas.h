// The part of cuBLASLt's interface that Keel uses. The library is loaded at run time, so neither it
// nor its header is needed to build. These values and layouts are the same in CUDA 12 and 13.

#ifndef KEEL_KERNELS_COMMON_CUDA_CUBLAS_H_
#define KEEL_KERNELS_COMMON_CUDA_CUBLAS_H_

#include <cstddef>
#include <cstdint>

#include "guards/allocator.h"

namespace keel::internal {

// What NVIDIA recommends from Hopper on.
inline constexpr int64_t kCublasWorkspaceBytes = 32 << 20;

namespace cublas {

// NOLINTNEXTLINE(performance-enum-size): the library's is an int.
enum Status : int { kSuccess = 0, kAllocFailed = 3, kInvalidValue = 7, kNotSupported = 15 };
inline constexpr int kReal32F = 0, kReal64F = 1, kReal16F = 2, kReal16BF = 14;
inline constexpr int kCompute32F = 68, kCompute64F = 70;
inline constexpr int kTransposeA = 3, kTransposeB = 4;  // Attributes of a description.
// Attributes of a preference. The alignments of A, B, C and D follow one another.
inline constexpr int kMaxWorkspaceBytes = 1, kReductionSchemes = 3, kAlignmentOfA = 5;
inline constexpr uint32_t kReduceInComputeType = 2;
inline constexpr size_t kAlignment = 256;  // Of the workspace, and what a preference assumes.

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};

}  // namespace cublas
}  // namespace keel::internal

// Matrices are column-major. Each void* that is not data is an opaque handle.
extern "C" {
int cublasLtCreate(void** handle);
int cublasLtDestroy(void* handle);
int cublasLtMatmulDescCreate(void** description, int compute_type, int scale_type);
int cublasLtMatmulDescSetAttribute(void* description, int attribute, const void* value,
                                   size_t bytes);
int cublasLtMatmulDescDestroy(void* description);
int cublasLtMatrixLayoutCreate(void** layout, int type, uint64_t rows, uint64_t columns,
                               int64_t pitch);
int cublasLtMatrixLayoutDestroy(void* layout);
int cublasLtMatmulPreferenceCreate(void** preference);
int cublasLtMatmulPreferenceSetAttribute(void* preference, int attribute, const void* value,
                                         size_t bytes);
int cublasLtMatmulPreferenceDestroy(void* preference);
int cublasLtMatmulAlgoGetHeuristic(void* handle, void* description, void* a, void* b, void* c,
                                   void* d, void* preference, int wanted,
                                   keel::internal::cublas::Heuristic* results, int* found);
int cublasLtMatmul(void* handle, void* description, const void* alpha, const void* a,
                   void* a_layout, const void* b, void* b_layout, const void* beta, const void* c,
                   void* c_layout, void* d, void* d_layout, const void* algorithm, void* workspace,
                   size_t workspace_bytes, keel::Stream stream);
}

#endif  // KEEL_KERNELS_COMMON_CUDA_CUBLAS_H_
