// A test double of cuBLASLt on the simulated GPUs. It takes what NVIDIA documents for
// cublasLtMatmul, and no more: column-major layouts, the listed combinations of types, a handle for
// each GPU, an aligned workspace, and pointers as aligned as the heuristic was promised. Its
// constants are NVIDIA's, written out apart from Keel's own.

#include <library_types.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "kernels/common/cuda/cublas.h"
#include "tests/sim/ptx/narrow.h"
#include "tests/sim/ptx/program.h"
#include "tests/sim/runtime/machine.h"

using namespace keel::sim;  // NOLINT(google-build-using-namespace): cuBLAS's calls must be global.

namespace {

constexpr int kInvalidValue = 7, kExecutionFailed = 13, kNotSupported = 15;

struct Handle {
  int gpu;
};
struct Description {
  int compute_type, scale_type;
  int32_t transposed[2] = {};
};
struct Layout {
  int size() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

  int type;
  int64_t rows, columns, pitch;
};
struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t alignments[4] = {256, 256, 256, 256};
  uint32_t reduction_schemes = 7;
};
static_assert(sizeof(Preference) <= sizeof(keel::internal::cublas::Heuristic::algorithm));

template <typename T>
T& As(void* handle) {
  return *static_cast<T*>(handle);
}

template <typename T>
int Create(const char* name, void** handle, const std::function<T(Machine&)>& make) {
  const cudaError_t error = DriverCall(name, [&](Machine& m) {
    *handle = new T(make(m));
    ++m.live_resources;
  });
  return error == cudaSuccess ? 0 : kInvalidValue;
}

template <typename T>
int Destroy(void* handle) {
  DriverCall(
      "cublasLtDestroy",
      [&](Machine& m) {
        delete &As<T>(handle);
        --m.live_resources;
      },
      CallKind::kRelease);
  return 0;
}

template <typename T>
int Set(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof field) return kInvalidValue;
  std::memcpy(&field, value, bytes);
  return 0;
}

// The rows and columns of a matrix once it has been transposed or not.
std::array<int64_t, 2> Shape(const Layout& layout, bool transposed) {
  return {transposed ? layout.columns : layout.rows, transposed ? layout.rows : layout.columns};
}

int Check(int gpu, const Description& how, const std::array<Layout, 4>& layouts) {
  const auto& [a, b, c, d] = layouts;
  const auto [rows, depth] = Shape(a, how.transposed[0] != 0);
  if (Shape(b, how.transposed[1] != 0) != std::array{depth, d.columns} || d.rows != rows ||
      Shape(c, false) != Shape(d, false))
    return kInvalidValue;
  const bool f64 = a.type == CUDA_R_64F;
  const bool listed = a.type == b.type && c.type == d.type &&
                      (c.type == a.type || (a.size() == 2 && c.type == CUDA_R_32F)) &&
                      how.compute_type == (f64 ? 70 : 68) &&
                      how.scale_type == (f64 ? CUDA_R_64F : CUDA_R_32F);
  return listed && (a.type != CUDA_R_16BF || Machine::Get().gpu(gpu).spec.compute_capability >= 80)
             ? 0
             : kNotSupported;
}

uint8_t* Column(int gpu, const void* data, const Layout& layout, int64_t column, bool writes) {
  Machine& m = Machine::Get();
  const uint64_t address = reinterpret_cast<uint64_t>(data) + column * layout.pitch * layout.size(),
                 bytes = layout.rows * layout.size();
  return m.memory.Access(gpu, address, bytes).Span(address, bytes, writes, true);
}

// Column-major, or if asked row-major.
std::vector<double> Read(int gpu, const void* data, const Layout& layout, bool by_rows) {
  std::vector<double> values(layout.rows * layout.columns);
  for (int64_t j = 0; j < layout.columns; ++j) {
    const void* column = Column(gpu, data, layout, j, false);
    for (int64_t i = 0; i < layout.rows; ++i) {
      values[by_rows ? i * layout.columns + j : j * layout.rows + i] =
          layout.type == CUDA_R_64F   ? static_cast<const double*>(column)[i]
          : layout.type == CUDA_R_32F ? static_cast<const float*>(column)[i]
          : layout.type == CUDA_R_16F ? F16::Decode(static_cast<const uint16_t*>(column)[i])
                                      : Bf16::Decode(static_cast<const uint16_t*>(column)[i]);
    }
  }
  return values;
}

void Write(void* column, int type, int64_t i, double value) {
  if (type == CUDA_R_64F) {
    static_cast<double*>(column)[i] = value;
  } else if (type == CUDA_R_32F) {
    static_cast<float*>(column)[i] = static_cast<float>(value);
  } else {
    static_cast<uint16_t*>(column)[i] =
        type == CUDA_R_16F ? F16::Encode(value) : Bf16::Encode(value);
  }
}

}  // namespace

// A context keeps its handle, so that is not among the resources that a call must release.
int cublasLtCreate(void** handle) {
  return DriverCall("cublasLtCreate", [&](Machine& m) { *handle = new Handle{m.Current().gpu}; }) ==
                 cudaSuccess
             ? 0
             : kExecutionFailed;
}
int cublasLtDestroy(void* handle) {
  delete &As<Handle>(handle);
  return 0;
}

int cublasLtMatmulDescCreate(void** description, int compute_type, int scale_type) {
  return Create<Description>("cublasLtMatmulDescCreate", description,
                             [&](Machine&) { return Description{compute_type, scale_type}; });
}
int cublasLtMatmulDescSetAttribute(void* description, int attribute, const void* value,
                                   size_t bytes) {
  return attribute == 3 || attribute == 4
             ? Set(As<Description>(description).transposed[attribute - 3], value, bytes)
             : kNotSupported;
}
int cublasLtMatmulDescDestroy(void* description) { return Destroy<Description>(description); }

int cublasLtMatrixLayoutCreate(void** layout, int type, uint64_t rows, uint64_t columns,
                               int64_t pitch) {
  return Create<Layout>("cublasLtMatrixLayoutCreate", layout, [&](Machine&) {
    Require(rows > 0 && columns > 0 && pitch >= static_cast<int64_t>(rows) &&
                std::max<uint64_t>(pitch, columns) <= INT32_MAX,
            cudaErrorInvalidValue);
    return Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), pitch};
  });
}
int cublasLtMatrixLayoutDestroy(void* layout) { return Destroy<Layout>(layout); }

int cublasLtMatmulPreferenceCreate(void** preference) {
  return Create<Preference>("cublasLtMatmulPreferenceCreate", preference,
                            [](Machine&) { return Preference{}; });
}
int cublasLtMatmulPreferenceSetAttribute(void* preference, int attribute, const void* value,
                                         size_t bytes) {
  auto& wanted = As<Preference>(preference);
  if (attribute == 1) return Set(wanted.workspace_bytes, value, bytes);
  if (attribute == 3) return Set(wanted.reduction_schemes, value, bytes);
  return attribute >= 5 && attribute <= 8 ? Set(wanted.alignments[attribute - 5], value, bytes)
                                          : kNotSupported;
}
int cublasLtMatmulPreferenceDestroy(void* preference) { return Destroy<Preference>(preference); }

// Its algorithm relies on everything that the preference allows.
int cublasLtMatmulAlgoGetHeuristic(void* handle, void* description, void* a, void* b, void* c,
                                   void* d, void* preference, int wanted,
                                   keel::internal::cublas::Heuristic* results, int* found) {
  if (wanted <= 0) return kInvalidValue;
  const int status = Check(As<Handle>(handle).gpu, As<Description>(description),
                           {As<Layout>(a), As<Layout>(b), As<Layout>(c), As<Layout>(d)});
  *found = status == 0;
  *results = {.workspace_bytes = As<Preference>(preference).workspace_bytes};
  std::memcpy(results->algorithm, preference, sizeof(Preference));
  return status;
}

int cublasLtMatmul(void* handle, void* description, const void* alpha, const void* a,
                   void* a_layout, const void* b, void* b_layout, const void* beta, const void* c,
                   void* c_layout, void* d, void* d_layout, const void* algorithm, void* workspace,
                   size_t workspace_bytes, keel::Stream stream) {
  const int gpu = As<Handle>(handle).gpu;
  const Description how = As<Description>(description);
  const std::array layouts = {As<Layout>(a_layout), As<Layout>(b_layout), As<Layout>(c_layout),
                              As<Layout>(d_layout)};
  if (const int status = Check(gpu, how, layouts)) return status;
  Preference promised;
  std::memcpy(&promised, algorithm, sizeof promised);
  if (workspace_bytes < promised.workspace_bytes ||
      reinterpret_cast<uintptr_t>(workspace) % 256 != 0)
    return kInvalidValue;
  const void* const pointers[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) {
    if ((reinterpret_cast<uintptr_t>(pointers[i]) | layouts[i].pitch * layouts[i].size()) %
            promised.alignments[i] !=
        0)
      return kNotSupported;
  }
  const auto scalar = [&](const void* value) {
    return how.scale_type == CUDA_R_64F ? *static_cast<const double*>(value)
                                        : *static_cast<const float*>(value);
  };
  const auto run = [=, times = scalar(alpha), keep = scalar(beta)] {
    Machine& m = Machine::Get();
    if (m.block_filter) return;  // Only a sample of the work runs, to be counted.
    m.memory.Access(gpu, reinterpret_cast<uint64_t>(workspace), workspace_bytes);
    const std::vector<double> left = Read(gpu, a, layouts[0], how.transposed[0] == 0),
                              right = Read(gpu, b, layouts[1], how.transposed[1] != 0),
                              before = keep == 0 ? std::vector<double>()
                                                 : Read(gpu, c, layouts[2], false);
    const auto [rows, depth] = Shape(layouts[0], how.transposed[0] != 0);
    for (int64_t j = 0; j < layouts[3].columns; ++j) {
      void* column = Column(gpu, d, layouts[3], j, true);
      for (int64_t i = 0; i < rows; ++i) {
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) sum += left[i * depth + k] * right[j * depth + k];
        Write(column, layouts[3].type, i,
              times * sum + (keep == 0 ? 0 : keep * before[j * rows + i]));
      }
    }
  };
  const cudaError_t error = DriverCall("cublasLtMatmul", [&](Machine& m) {
    CUstream_st& queue = m.Stream(stream);
    Require(m.Current().gpu == gpu && queue.context->gpu == gpu, cudaErrorInvalidResourceHandle);
    m.Enqueue(queue, {.run = run});
  });
  return error == cudaSuccess ? 0 : kExecutionFailed;
}
