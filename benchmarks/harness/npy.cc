#include "benchmarks/harness/npy.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "benchmarks/harness/files.h"
#include "guards/status_macros.h"
#include "kernels/common/scalar.h"

namespace keel::benchmarks {
namespace {

template <typename... Pieces>
absl::Status Bad(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

struct Header {
  char kind;  // b, i, u or f
  int size;
  bool big_endian, fortran_order;
  Dims shape;
};

// What follows `key` in the header, which is a Python dictionary.
std::string_view ValueOf(std::string_view text, std::string_view key) {
  const size_t colon = text.find(':', text.find(key));
  return colon == std::string_view::npos
             ? ""
             : absl::StripLeadingAsciiWhitespace(text.substr(colon + 1));
}

absl::StatusOr<Header> ParseHeader(std::string_view text) {
  const std::string_view descr = ValueOf(text, "descr"), order = ValueOf(text, "fortran_order"),
                         shape = ValueOf(text, "shape");
  if (descr.empty() || !(order.starts_with("True") || order.starts_with("False")) ||
      !shape.starts_with('(') || shape.find(')') == std::string_view::npos) {
    return Bad("its header is damaged: expected descr, fortran_order and shape.");
  }
  if (descr[0] == '[') return Bad("it holds a structured array; save one field of it.");
  const std::string_view type = descr.substr(1, descr.find(descr[0], 1) - 1);
  Header header{.kind = type.size() > 2 ? type[1] : '?',
                .big_endian = type.starts_with('>'),
                .fortran_order = order.starts_with("True")};
  const std::initializer_list<std::string_view> known = {"b1", "i1", "i2", "i4", "i8", "u1", "u2",
                                                         "u4", "u8", "f2", "f4", "f8", "f16"};
  if (type.empty() || std::ranges::count(known, type.substr(1)) == 0 ||
      !absl::SimpleAtoi(type.substr(2), &header.size)) {
    return Bad("its dtype is '", type, "'; expected real numbers or integers.");
  }
  for (std::string_view extent :
       absl::StrSplit(shape.substr(1, shape.find(')') - 1), ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(absl::StripSuffix(extent, "L"), &header.shape.emplace_back()) ||
        header.shape.back() < 0) {
      return Bad("its shape has the extent '", absl::StripAsciiWhitespace(extent), "'.");
    }
  }
  return header;
}

template <typename T>
T Load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// A long double holds every int64 and uint64 exactly.
long double Element(const Header& header, const char* at) {
  char bytes[16] = {};
  header.big_endian ? std::reverse_copy(at, at + header.size, bytes)
                    : std::copy(at, at + header.size, bytes);
  if (header.kind == 'f') {
    if (header.size == 16) return Load<long double>(bytes);
    return header.size == 2   ? internal::Widen(Load<Half>(bytes))
           : header.size == 4 ? Load<float>(bytes)
                              : Load<double>(bytes);
  }
  if (header.kind != 'i') return Load<uint64_t>(bytes);
  const int spare = 64 - 8 * header.size;
  return Load<int64_t>(bytes) << spare >> spare;
}

// Where the i-th element in row-major order is stored.
int64_t Stored(const Header& header, int64_t i) {
  if (!header.fortran_order) return i;
  int64_t index = 0;
  for (size_t axis = header.shape.size(); axis-- > 0; i /= header.shape[axis])
    index = index * header.shape[axis] + i % header.shape[axis];
  return index;
}

}  // namespace

absl::StatusOr<Array> ParseNpy(std::string_view bytes, ReadAs as) {
  if (bytes.starts_with("PK"))
    return Bad("it is a zip archive (.npz or .pt); save one array with numpy.save.");
  if (!bytes.starts_with("\x93NUMPY"))
    return Bad(bytes.empty() ? "it is empty."
                             : "it is not a .npy file; save the array with numpy.save.");
  if (bytes.size() < 12) return Bad("it is truncated, within its header.");
  if (bytes[6] < 1 || bytes[6] > 3)
    return Bad("its format version is ", int{bytes[6]}, "; expected 1 to 3.");
  const size_t start = bytes[6] == 1 ? 10 : 12,
               length = bytes[6] == 1 ? Load<uint16_t>(&bytes[8]) : Load<uint32_t>(&bytes[8]);
  if (bytes.size() - start < length) return Bad("it is truncated, within its header.");
  KEEL_ASSIGN_OR_RETURN(const Header header, ParseHeader(bytes.substr(start, length)));
  const std::string_view data = bytes.substr(start + length);
  Dims in_bytes = header.shape;
  in_bytes.push_back(header.size);
  const int64_t needed = DenseBytes(DType::kU8, in_bytes);
  if (needed < 0) return Bad("its shape ", ToString(header.shape), " is too large for any memory.");
  if (needed != std::ssize(data)) {
    return Bad(needed > std::ssize(data) ? "it is truncated" : "it is longer than one array",
               ": shape ", ToString(header.shape), " takes ", needed, " bytes, and ", data.size(),
               " follow the header.");
  }
  KEEL_RETURN_IF_ERROR(CheckFits("its", header.shape));

  Array array{.dtype = DType::kI64, .shape = header.shape};
  if (as == ReadAs::kReals)
    array.dtype = header.kind != 'f' || header.size == 4 ? DType::kF32
                  : header.size == 2                     ? DType::kF16
                                                         : DType::kF64;
  for (int64_t i = 0; i < needed / header.size; ++i) {
    const long double value = Element(header, &data[Stored(header, i) * header.size]);
    if (as == ReadAs::kReals) {
      array.reals.push_back(array.dtype == DType::kF32 ? static_cast<float>(value)
                                                       : static_cast<double>(value));
    } else if (value == std::trunc(value) && value >= -0x1p63L && value < 0x1p63L) {
      array.integers.push_back(static_cast<int64_t>(value));
    } else {
      return Bad("element ", i, " is ", static_cast<double>(value),
                 "; expected a whole number that fits int64.");
    }
  }
  return array;
}

absl::StatusOr<Array> ReadNpy(const std::string& path, ReadAs as) {
  KEEL_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<Array> array = ParseNpy(bytes, as);
  return array.ok() ? std::move(array) : Bad(path, ": ", array.status().message());
}

}  // namespace keel::benchmarks
