#include "python/binding/group.h"

#include <nanobind/stl/vector.h>

#include <memory>

#include "guards/internal/ranks.h"

namespace keel::python {
namespace {

using internal::Transfer;

class TorchCollectives final : public internal::Collectives {
 public:
  TorchCollectives(const nb::handle& target, int size) : target_(target), size_(size) {}

  absl::Status Run(const std::vector<Transfer>& transfers) override {
    constexpr const char* kMethods[] = {"all_gather", "all_reduce", "gather_rows", "scatter_rows",
                                        "sum_rows"};
    return CallPython(absl::StatusCode::kUnavailable, [&] {
      for (const Transfer& t : transfers) {
        const nb::object method = target_.attr(kMethods[static_cast<int>(t.kind)]);
        if (t.layout.ranks() == 0) {
          method(Borrow(t.from), Borrow(t.to));
          continue;
        }
        Dims row = (t.from.present() ? t.from : t.to).shape;
        row[0] = 1;
        std::vector<int64_t> sizes(size_, DenseBytes(DType::kU8, row));
        for (int r = 0; r < size_; ++r) sizes[r] *= t.layout.end(r) - t.layout.begin(r);
        method(Borrow(t.from), Borrow(t.to), sizes, t.root);
      }
    });
  }

  absl::Status ShareProposals(void* proposals) override {
    return CallPython(absl::StatusCode::kUnavailable, [&] {
      target_.attr("share_proposals")(Borrow({proposals, DType::kU8, {size_ * kProposalBytes}}));
    });
  }

  // PyTorch orders its collectives with the current stream, and has its own timeout.
  absl::Status Wait() override { return absl::OkStatus(); }
  bool aborted() const override { return false; }

 private:
  const nb::handle& target_;
  const int size_;
};

Group MakeGroup(Context context, int rank, int size, const nb::handle& target) {
  std::vector<Context> members;
  members.push_back(std::move(context));
  return ValueOrRaise(internal::Ranks::CreateGroup(
      std::move(members), rank, size, std::make_unique<TorchCollectives>(target, size)));
}

}  // namespace

SharedGroup::SharedGroup(const SharedContext& like, int rank, int size)
    : group_(MakeGroup(like.Twin(), rank, size, collectives_)) {}

void SharedGroup::Call::Run(absl::FunctionRef<absl::Status(Group&)> body, bool same_faults) const {
  Group& ranks = group->group_;
  group->collectives_ = collectives;
  ranks.context(0).SetFaultPolicy(policy);
  ranks.ranks().AddTerms(terms);
  absl::Status status, faults;
  {
    const nb::gil_scoped_release release;
    status = body(ranks);
    if (!status.ok()) {
      ranks.context(0).Synchronize().IgnoreError();  // Its faults must not be blamed on the next.
    } else if (!policy.muted) {
      faults = same_faults ? ranks.context(0).Synchronize() : ranks.Synchronize();
    }
  }
  Raise(status);
  const std::optional<Fault>& own = ranks.context(0).last_fault();
  const std::optional<FaultFields> fields = same_faults && own ? own->Fields() : ranks.last_fault();
  if (!absl::IsOutOfRange(faults) || !fields) return Raise(faults);
  Report report{*fields, std::string(faults.message())};
  report.fields.tag = policy.tag;  // The other rank's means nothing here.
  Deliver({report}, report.message, false);
}

}  // namespace keel::python
