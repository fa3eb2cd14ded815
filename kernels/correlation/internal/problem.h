// A validated call, shared by the CUDA and CPU kernels.
//
// Everything reduces to the "product": the volume for kernel 1, stride 1 and no padding. Other
// windows are a box sum of it, so a larger kernel adds nothing per channel. Stereo is a product
// with one image per group and a patch of one row.
//
// A patch dilation q pairs only pixels that are equal modulo q. So each such "phase" is an
// independent problem with q = 1, whose product is a band of the matrix product of two image rows.

#ifndef KEEL_KERNELS_CORRELATION_INTERNAL_PROBLEM_H_
#define KEEL_KERNELS_CORRELATION_INTERNAL_PROBLEM_H_

#include <cstdint>

#include "kernels/common/scalar.h"

namespace keel::internal::correlation {

struct Axis {
  KEEL_HOST_DEVICE int phases() const { return Min(step, size); }
  // Pixels in a phase.
  KEEL_HOST_DEVICE int Length(int phase = 0) const { return (size - phase + step - 1) / step; }
  KEEL_HOST_DEVICE int Pitch() const { return step * spacing; }
  KEEL_HOST_DEVICE int Offset(int index) const { return (first + index) * Pitch(); }
  KEEL_HOST_DEVICE bool windowed() const { return kernel != 1 || stride != 1 || padding != 0; }

  // Calls body(pixel) for the taps of an output's window that are in the image. A window may be
  // far larger than that.
  template <typename Body>
  KEEL_HOST_DEVICE void ForPixelsOf(int output, Body body) const {
    const int start = output * stride - padding,
              end = Min(start + (kernel - 1) * dilation + 1, size);
    for (int at = start + RoundUp(Max(-start, 0), dilation); at < end; at += dilation) body(at);
  }

  // Calls body(output) for the windows that hold a pixel, going by taps or outputs if fewer.
  template <typename Body>
  KEEL_HOST_DEVICE void ForWindowsAt(int pixel, Body body) const {
    const bool by_taps = kernel <= outputs;
    const int step = by_taps ? dilation : stride, other = by_taps ? stride : dilation;
    for (int i = 0, rest = pixel + padding; i < Min(kernel, outputs) && rest >= 0;
         ++i, rest -= step) {
      if (rest % other == 0 && rest / other < Max(kernel, outputs))
        body(by_taps ? rest / other : i);
    }
  }

  KEEL_HOST_DEVICE bool InSomeWindow(int pixel) const {
    bool found = false;
    ForWindowsAt(pixel, [&](int) { found = true; });
    return found;
  }

  // The patch as the second input sees it: index i there is index patch - 1 - i here.
  KEEL_HOST_DEVICE int MirroredFirst() const { return 1 - first - patch; }

  int size, patch;
  int first, step;  // Patch index i looks (first + i) step spacing pixels ahead.
  int outputs, kernel = 1, stride = 1, padding = 0, dilation = 1;
  int spacing = 1;  // A part of the patch dilation that a back end does not split into phases.
};

// In both, an image is group `image % groups` of batch entry `image / groups`.
struct Image {
  template <typename T>
  KEEL_HOST_DEVICE T* Row(int image, int groups, int row) const {
    return static_cast<T*>(data) + image / groups * batch + image % groups * group + row * y;
  }

  void* data = nullptr;
  int64_t batch, group, channel, y, x;
};

struct Volume {
  template <typename T>
  KEEL_HOST_DEVICE T* Row(int image, int groups, int patch_row, int row) const {
    return static_cast<T*>(data) + image / groups * batch + image % groups * group + patch_row * u +
           row * y;
  }

  void* data = nullptr;
  int64_t batch, group, u, v, y, x;
};

struct Problem {
  template <typename A>
  KEEL_HOST_DEVICE A Scale() const {
    if constexpr (sizeof(A) == 8)
      return scale;
    else
      return scale_f32;
  }

  // One element of the product, term by term.
  template <typename T>
  KEEL_HOST_DEVICE Acc<T> ExactProduct(int image, int u, int v, int row, int column) const {
    const int row2 = row + y.Offset(u), column2 = column + x.Offset(v);
    if (!InBounds(row2, y.size) || !InBounds(column2, x.size)) return 0;
    const T* a = input1.Row<T>(image, groups, row) + column * input1.x;
    const T* b = input2.Row<T>(image, groups, row2) + column2 * input2.x;
    Acc<T> sum = 0;
    for (int c = 0; c < channels; ++c)
      sum += Widen(a[c * input1.channel]) * Widen(b[c * input2.channel]);
    return sum * Scale<Acc<T>>();
  }

  // The same for one element of `gradient`. The tiled kernels multiply by zeros where terms are
  // left out, so they come here for the rare result that is not finite.
  template <typename T>
  KEEL_HOST_DEVICE Acc<T> ExactGradient(int image, int c, int row, int column) const {
    const Image& from = source();
    Acc<T> total = 0;
    for (int u = 0; u < y.patch; ++u) {
      const int other_row = second ? row - y.Offset(u) : row + y.Offset(u),
                row1 = second ? other_row : row;
      if (!InBounds(other_row, y.size) || !y.InSomeWindow(row1)) continue;
      const T* other = from.Row<T>(image, groups, other_row) + c * from.channel;
      const T* upstream = volume.Row<T>(image, groups, u, row1);
      Acc<T> sum = 0;
      for (int v = 0; v < x.patch; ++v) {
        const int other_column = second ? column - x.Offset(v) : column + x.Offset(v),
                  column1 = second ? other_column : column;
        if (!InBounds(other_column, x.size) || (x.windowed() && !x.InSomeWindow(column1))) continue;
        sum += Widen(upstream[v * volume.v + column1 * volume.x]) *
               Widen(other[other_column * from.x]);
      }
      total += sum;
    }
    return total * Scale<Acc<T>>();
  }

  // Forward: one output, as the box sum of the wide product in `volume`.
  template <typename T>
  KEEL_HOST_DEVICE void SumWindow(const Volume& output, int image, int u, int v, int row,
                                  int column) const {
    Acc<T> sum = 0;
    y.ForPixelsOf(row, [&](int at_y) {
      const Acc<T>* product = volume.Row<Acc<T>>(image, 1, u, at_y) + v * volume.v;
      Acc<T> line = 0;
      x.ForPixelsOf(column, [&](int at_x) { line += product[at_x]; });
      sum += line;
    });
    output.Row<T>(image, 1, u, row)[v * output.v + column * output.x] = RoundTo<T>(sum);
  }

  // Backward: one element of the product's gradient in `volume`, from the windows that hold it.
  template <typename T>
  KEEL_HOST_DEVICE void SpreadWindows(const Volume& upstream, int image, int u, int v, int row,
                                      int column) const {
    Acc<T> sum = 0;
    y.ForWindowsAt(row, [&](int h) {
      const T* line = upstream.Row<T>(image, 1, u, h) + v * upstream.v;
      x.ForWindowsAt(column, [&](int w) { sum += Widen(line[w * upstream.x]); });
    });
    volume.Row<Acc<T>>(image, 1, u, row)[v * volume.v + column] = sum;
  }

  // The input that `gradient` is a weighted sum of.
  KEEL_HOST_DEVICE const Image& source() const { return second ? input1 : input2; }

  DType dtype;
  int images, groups = 1, channels;
  bool transposed = false;  // Whether y is the caller's width, and x its height.
  Axis y, x;
  double scale;
  float scale_f32;
  Image input1, input2;
  Volume volume;             // The product, or its gradient.
  bool wide_volume = false;  // Forward: the product is stored unrounded, for a box sum.
  Image gradient;            // Backward: of the first input,
  bool second = false;       // or of the second.
};

enum class WindowPass : uint8_t { kSum, kSpread };

}  // namespace keel::internal::correlation

#endif  // KEEL_KERNELS_CORRELATION_INTERNAL_PROBLEM_H_
