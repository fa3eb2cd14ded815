#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "guards/device_check.h"
#include "guards/inventory.h"
#include "python/binding/errors.h"
#include "python/binding/module.h"

namespace keel::python {

void BindDevices(nanobind::module_& module) {
  nanobind::class_<GpuInfo>(module, "Gpu")
      .def_ro("ordinal", &GpuInfo::ordinal)
      .def_ro("smi_index", &GpuInfo::smi_index)
      .def_ro("pci_id", &GpuInfo::pci_id)
      .def_ro("uuid", &GpuInfo::uuid)
      .def_ro("name", &GpuInfo::name)
      .def_ro("memory_bytes", &GpuInfo::memory_bytes)
      .def_ro("compute_capability", &GpuInfo::compute_capability)
      .def_ro("peers", &GpuInfo::peers);
  module.def("gpus", [] { return ListGpus().value_or(std::vector<GpuInfo>()); });
  module.def(
      "check_gpus",
      [] {
        std::vector<std::pair<std::string, std::optional<std::string>>> results;
        for (const auto& [subject, status] : CheckDevices(ValueOrRaise(ParseDevices("all")))) {
          results.emplace_back(subject, std::nullopt);
          if (!status.ok()) results.back().second = status.message();
        }
        return results;
      },
      "What was checked, and its error if it failed. Raises if there is no GPU.");
}

}  // namespace keel::python
