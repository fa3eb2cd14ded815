// A number in a tuning header that `//benchmarks:compare --sweep` tries other values for.

#ifndef KEEL_KERNELS_COMMON_TUNABLE_H_
#define KEEL_KERNELS_COMMON_TUNABLE_H_

namespace keel::internal {

struct Tunable {
  // While it lives, `tunable` has another value on this thread.
  class Trial {
   public:
    Trial(const Tunable& tunable, int value) {
      on_trial = &tunable;
      trial_value = value;
    }
    Trial(const Trial&) = delete;
    Trial& operator=(const Trial&) = delete;
    ~Trial() { on_trial = nullptr; }
  };

  int operator()() const { return on_trial == this ? trial_value : usual; }

  int usual;

 private:
  static inline thread_local const Tunable* on_trial = nullptr;
  static inline thread_local int trial_value = 0;
};

}  // namespace keel::internal

#endif  // KEEL_KERNELS_COMMON_TUNABLE_H_
