// Results for people: a table with a column per device, and a self-contained page with charts.

#ifndef KEEL_BENCHMARKS_REPORT_REPORT_H_
#define KEEL_BENCHMARKS_REPORT_REPORT_H_

#include <string>

#include "benchmarks/report/results.h"

namespace keel::benchmarks {

// `baseline` may be empty.
std::string ToTable(const Results& results, const Results& baseline);
std::string ToHtml(const Results& results, const Results& baseline);

}  // namespace keel::benchmarks

#endif  // KEEL_BENCHMARKS_REPORT_REPORT_H_
