#include "guards/group.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "guards/internal/ranks.h"
#include "guards/operation.h"
#include "guards/status_macros.h"

namespace keel {
namespace internal {

struct Ranks::SentProposal {
  int64_t rows, second_rows;
  absl::StatusCode code;
  bool wrong_dtype;
  FaultFields fault;  // With OutOfRange.
  // The terms, or the error's message.
  char text[Collectives::kProposalBytes - 24 - sizeof(FaultFields)];
};

absl::StatusOr<Group> Ranks::CreateGroup(std::vector<Context> members, int first_rank, int size,
                                         std::unique_ptr<Collectives> collectives) {
  if (members.empty() || first_rank < 0 || first_rank + std::ssize(members) > size) {
    return absl::InvalidArgumentError(absl::StrCat(
        members.size(), " members from rank ", first_rank, " do not fit a group of ", size, "."));
  }
  auto ranks = std::make_unique<Ranks>();
  ranks->first_rank_ = first_rank;
  ranks->size_ = size;
  ranks->members_ = std::move(members);
  ranks->collectives_ = std::move(collectives);
  return Group(std::move(ranks));
}

// Copies, and loading a kernel, wait for the GPU without a time limit. So where a rank can be lost,
// no collective is left in flight.
absl::Status Ranks::Exchange(const std::vector<Transfer>& transfers) {
  KEEL_RETURN_IF_ERROR(collectives_->Run(transfers));
  return members() < size_ ? collectives_->Wait() : absl::OkStatus();
}

absl::StatusOr<ShardLayout> Ranks::Agree(absl::FunctionRef<absl::StatusOr<Proposal>(int)> propose,
                                         ShardLayout* second) {
  static_assert(sizeof(SentProposal) == Collectives::kProposalBytes);
  const std::string callers_terms = std::exchange(callers_terms_, "");
  std::vector<SentProposal> proposals(size_);
  for (int m = 0; m < members(); ++m) {
    const absl::StatusOr<Proposal> proposal = propose(m);
    const absl::Status& status = proposal.status();
    const std::optional<Fault>& fault = members_[m].last_fault();
    SentProposal& sent = proposals[first_rank_ + m] = {proposal.ok() ? proposal->rows : 0,
                                                       proposal.ok() ? proposal->second_rows : 0,
                                                       status.code(),
                                                       IsWrongDType(status),
                                                       {.rank = -1}};
    if (absl::IsOutOfRange(status) && fault) sent.fault = fault->Fields();
    const std::string text =
        proposal.ok() ? proposal->terms + callers_terms : std::string(status.message());
    text.copy(sent.text, sizeof sent.text - 1);
  }
  if (members() < size_) KEEL_RETURN_IF_ERROR(collectives_->ShareProposals(proposals.data()));
  for (int r = 0; r < size_; ++r) {
    const auto& [rows, second_rows, code, wrong_dtype, fault, text] = proposals[r];
    if (code == absl::StatusCode::kOk) continue;
    if (code == absl::StatusCode::kOutOfRange) last_fault_ = fault;
    // The message of a fault in a shard names its rank already.
    const absl::Status status(code, fault.rank >= 0 ? text : absl::StrCat("rank ", r, ": ", text));
    return wrong_dtype ? MarkWrongDType(status) : status;
  }
  std::vector<int64_t> rows, second_rows;
  for (int r = 0; r < size_; ++r) {
    if (std::string_view(proposals[r].text) != proposals[0].text) {
      return absl::InvalidArgumentError(absl::StrCat("the ranks disagree: rank 0 has ",
                                                     proposals[0].text, ", but rank ", r, " has ",
                                                     proposals[r].text, "."));
    }
    rows.push_back(proposals[r].rows);
    second_rows.push_back(proposals[r].second_rows);
  }
  if (second != nullptr) *second = ShardLayout(second_rows);
  return ShardLayout(rows);
}

absl::Status Ranks::Each(absl::FunctionRef<absl::Status(int)> step) {
  const auto propose = [&](int member) -> absl::StatusOr<Proposal> {
    KEEL_RETURN_IF_ERROR(step(member));
    return Proposal{};
  };
  return Agree(propose).status();
}

}  // namespace internal

Group::Group(std::unique_ptr<internal::Ranks> ranks) : ranks_(std::move(ranks)) {}
Group::Group(Group&&) noexcept = default;
Group& Group::operator=(Group&&) noexcept = default;
Group::~Group() = default;

int Group::size() const { return ranks_->size_; }
int Group::members() const { return ranks_->members(); }
int Group::rank(int member) const { return ranks_->first_rank_ + member; }
Context& Group::context(int member) { return ranks_->members_[member]; }
const std::optional<FaultFields>& Group::last_fault() const { return ranks_->last_fault_; }
bool Group::aborted() const { return ranks_->collectives_->aborted(); }

absl::Status Group::Synchronize() {
  KEEL_RETURN_IF_ERROR(ranks_->collectives_->Wait());
  return ranks_->Each([&](int member) { return context(member).Synchronize(); });
}

}  // namespace keel
