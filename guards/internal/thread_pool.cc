#include "guards/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <vector>

namespace keel {
namespace {

std::atomic<int> fork_generation{0};

int AvailableCpus() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
}

// Operations issue several short loops in a row, and waking a sleeping thread takes longer than
// many of them. So spin for some tens of microseconds first.
void AwaitChange(const std::atomic<int>& word, int old) {
  for (int spin = 0; spin < 2000; ++spin) {
    if (word.load(std::memory_order_acquire) != old) return;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  word.wait(old, std::memory_order_acquire);
}

}  // namespace

int ForkGeneration() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });
  return fork_generation.load(std::memory_order_relaxed);
}

class ThreadPool::Crew {
 public:
  explicit Crew(int helpers) {
    for (int i = 0; i < helpers; ++i) {
      pthread_t thread;
      if (pthread_create(&thread, nullptr, &Main, this) == 0) threads_.push_back(thread);
    }
  }

  ~Crew() {
    body_ = nullptr;
    StartRound();
    for (pthread_t thread : threads_) pthread_join(thread, nullptr);
  }

  bool forked() const { return generation_ != ForkGeneration(); }

  void Run(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) {
    body_ = &body;
    tasks_ = tasks;
    next_.store(0, std::memory_order_relaxed);
    busy_.store(static_cast<int>(threads_.size()), std::memory_order_relaxed);
    StartRound();
    Work(0);
    while (const int busy = busy_.load(std::memory_order_acquire)) AwaitChange(busy_, busy);
  }

 private:
  static void* Main(void* argument) {
    Crew& crew = *static_cast<Crew*>(argument);
    const int worker = ++crew.workers_;
    for (unsigned round = 0;; ++round) {
      AwaitChange(crew.round_, static_cast<int>(round));
      if (crew.body_ == nullptr) return nullptr;
      crew.Work(worker);
      if (crew.busy_.fetch_sub(1) == 1) crew.busy_.notify_one();
    }
  }

  void StartRound() {
    ++round_;
    round_.notify_all();
  }

  void Work(int worker) {
    for (int64_t task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_;) {
      (*body_)(task, worker);
    }
  }

  const int generation_ = ForkGeneration();
  std::vector<pthread_t> threads_;
  const absl::FunctionRef<void(int64_t, int)>* body_ = nullptr;
  int64_t tasks_ = 0;
  std::atomic<int> workers_{0}, round_{0}, busy_{0};
  alignas(64) std::atomic<int64_t> next_{0};
};

ThreadPool::ThreadPool(int threads, BorrowThreads borrow)
    : threads_(threads > 0 ? threads : AvailableCpus()), borrow_(std::move(borrow)) {}

ThreadPool::~ThreadPool() { AbandonIfForked(); }

void ThreadPool::AbandonIfForked() {
  // The parent's threads cannot be joined from here, so their few bytes are left behind.
  if (crew_ != nullptr && crew_->forked()) {
    [[maybe_unused]] const Crew* const abandoned = crew_.release();
  }
}

void ThreadPool::Run(int64_t tasks, absl::FunctionRef<void(int64_t, int)> body) {
  if (tasks <= 1 || threads_ == 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  if (borrow_) {
    std::atomic<int64_t> next{0};
    std::atomic<int> workers{0};
    return borrow_(threads_, [&] {
      const int worker = workers++;
      for (int64_t task; (task = next++) < tasks;) body(task, worker);
    });
  }
  AbandonIfForked();
  if (crew_ == nullptr) crew_ = std::make_unique<Crew>(threads_ - 1);
  crew_->Run(tasks, body);
}

void ThreadPool::RunRanges(int64_t size, int64_t grain,
                           absl::FunctionRef<void(int64_t, int64_t, int)> body) {
  grain = std::max<int64_t>(grain, 1);
  Run((size + grain - 1) / grain, [&](int64_t task, int worker) {
    body(task * grain, std::min(size, (task + 1) * grain), worker);
  });
}

}  // namespace keel
