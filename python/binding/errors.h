// Statuses leave as exceptions, and faults as objects that the Python package words and raises.

#ifndef KEEL_PYTHON_BINDING_ERRORS_H_
#define KEEL_PYTHON_BINDING_ERRORS_H_

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "guards/fault.h"

namespace keel::python {

// Runs Python code for a call that has let go of the GIL. An exception becomes a status of that
// code, and is kept for Raise(), so that the caller gets the original.
absl::Status CallPython(absl::StatusCode code, absl::FunctionRef<void()> body);

// Does nothing if it is OK.
void Raise(const absl::Status& status);

template <typename T>
T ValueOrRaise(absl::StatusOr<T> value) {
  Raise(value.status());
  return *std::move(value);
}

struct Report {
  FaultFields fields;
  std::string message;
};

// Hands faults to the Python package, which raises unless all were skipped. `summary` is the
// message for all of them together.
void Deliver(const std::vector<Report>& reports, std::string_view summary, bool late);

}  // namespace keel::python

#endif  // KEEL_PYTHON_BINDING_ERRORS_H_
