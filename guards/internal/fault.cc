#include "guards/fault.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace keel {

const char* Fault::argument() const {
  return axis == 0 && site.name != nullptr ? site.name : site.kind->names[axis];
}

Dims Fault::Coordinates() const {
  Dims coordinates = {position};
  for (int i = 2; i >= 0; --i) {
    if (site.extents[i] == 0) continue;
    coordinates.insert(coordinates.begin() + 1, coordinates[0] % site.extents[i]);
    coordinates[0] /= site.extents[i];
  }
  return coordinates;
}

std::string Fault::Place() const { return argument() + ToString(Coordinates()); }

FaultFields Fault::Fields() const {
  const Dims coordinates = Coordinates();
  FaultFields fields{.axes = static_cast<int>(coordinates.size()),
                     .position = position,
                     .value = value,
                     .lowest = lowest,
                     .highest = highest,
                     .limit = site.limits[axis],
                     .count = std::min(count, site.total),
                     .total = site.total,
                     .real = site.kind->real,
                     .skipped = site.skips != 0,
                     .ordinal = device.is_cuda() ? device.ordinal() : -1,
                     .rank = static_cast<int>(site.rank),
                     .tag = site.tag};
  std::string_view(site.operation).copy(fields.operation, sizeof fields.operation - 1);
  std::string_view(argument() != nullptr ? argument() : "")
      .copy(fields.argument, sizeof fields.argument - 1);
  std::ranges::copy(coordinates, fields.coordinates);
  return fields;
}

std::string Fault::Message() const {
  std::string text = absl::StrFormat("%s on %v%s: ", site.operation, device,
                                     site.rank < 0 ? "" : absl::StrCat(" (rank ", site.rank, ")"));
  if (site.kind->describe != nullptr) return text + site.kind->describe(*this);
  const int64_t limit = site.limits[axis];
  absl::StrAppendFormat(&text, "%s = %d is outside [%d, %d). ", Place(), value,
                        site.wraps ? -limit : 0, limit);
  // Replays of one captured call add up, and can pass its total.
  absl::StrAppendFormat(&text, "%d of %d %s%s %s out of range.", std::min(count, site.total),
                        site.total, site.kind->plural, site.rank < 0 ? "" : " on that rank",
                        count == 1 ? "is" : "are");
  if (site.kind->hint != nullptr) {
    if (const std::string hint = site.kind->hint(*this); !hint.empty()) {
      absl::StrAppend(&text, " ", hint);
    }
  }
  if (elsewhere > 0) absl::StrAppend(&text, " The call's other lists hold ", elsewhere, " more.");
  if (later > 0) absl::StrAppend(&text, " Later calls met ", later, " more.");
  return text;
}

FaultSite SiteOver(const TensorView& positions, FaultSite site) {
  site.total = positions.size();
  // Beyond four axes, the last ones are reported as one.
  for (int axis = 1; axis < positions.rank(); ++axis) {
    int64_t& extent = site.extents[std::min(axis - 1, 2)];
    extent = std::max<int64_t>(extent, 1) * positions.shape[axis];
  }
  return site;
}

Fault DecodeFault(const FaultRecord& record, Device device) {
  uint64_t bits = 0;
  for (int i = 0; i < 3; ++i) {
    bits |= (record.first[i] & FaultRecord::kValueMask) << (i * FaultRecord::kValueBits);
  }
  const auto key = static_cast<int64_t>(~record.first[0] >> FaultRecord::kValueBits);
  int64_t row_size = 1;
  for (int64_t extent : record.site.extents) row_size *= std::max<int64_t>(extent, 1);
  return {.device = device,
          .site = record.site,
          .position = key / 4 + record.site.first_row * row_size,
          .axis = static_cast<int>(key % 4),
          .value = static_cast<int64_t>(bits),
          .count = static_cast<int64_t>(record.count),
          .lowest = static_cast<int64_t>(~record.lowest ^ FaultRecord::kSignBit),
          .highest = static_cast<int64_t>(record.highest ^ FaultRecord::kSignBit),
          .later = static_cast<int64_t>(record.later)};
}

}  // namespace keel
