#include "bindings/signals.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <bitset>
#include <chrono>
#include <csignal>
#include <mutex>
#include <optional>

#include "base/scope_exit.h"
#include "bindings/wakeup_pipe.h"

namespace kvx::python {
namespace {

namespace nb = nanobind;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPollInterval{2};
// A timer must not starve a call. Once a signal has restarted it this often, or has cost it this
// much time, that signal waits for the call's end. Ctrl-C is worth any time.
constexpr int kMostRestarts = 8;
constexpr std::chrono::milliseconds kMostLostTime{250};

// A handler's own calls heed only Ctrl-C, or a timer would run that handler within itself for as
// long as they wait. At this depth, they heed nothing.
constexpr int kMostNestedHandlers = 4;

std::optional<pthread_t> main_thread;  // which the GIL guards
thread_local int nested_handlers = 0;

bool is_main_thread() { return main_thread && pthread_equal(*main_thread, pthread_self()); }

// These signals only report an event. Their handlers hardly ever raise, so stopping a call for them
// would just make it start again.
bool is_mere_notice(size_t number) {
  return number == SIGCHLD || number == SIGWINCH || number == SIGCONT || number == SIGURG ||
         number == SIGIO;
}

void run_pending_handlers() {
  ++nested_handlers;
  const ScopeExit leave([] { --nested_handlers; });
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

class StopAtOnce final : public Interruption {
 public:
  bool is_requested() noexcept override { return true; }
};

StopAtOnce stop_at_once;

}  // namespace

class SignalWatch::Listener final : public Interruption {
 public:
  // Returns false if Python will not tell of its signals.
  bool start_attempt() {
    arrived_.reset();
    is_stopped_ = false;
    started_ = Clock::now();
    pipe_ = WakeupPipe::open();
    return pipe_ != nullptr;
  }

  void end_attempt(const Interrupted& stop) {
    pipe_.reset();
    if (stop.was_waiting) return;  // which loses nothing
    const Clock::duration lost = Clock::now() - started_;
    for (size_t number = 0; number < costs_.size(); ++number) {
      if (!arrived_[number]) continue;
      costs_[number].restarts += 1;
      costs_[number].lost += lost;
    }
  }

  bool is_requested() noexcept override {
    if (is_stopped_) return true;
    const Clock::time_point now = Clock::now();
    if (now < next_poll_.load()) return false;
    const std::unique_lock lock(polling_, std::try_to_lock);
    if (!lock.owns_lock()) return false;
    next_poll_ = now + kPollInterval;
    arrived_ |= pipe_->read();
    for (size_t number = 0; number < costs_.size(); ++number) {
      if (arrived_[number] && may_stop_call(number)) is_stopped_ = true;
    }
    return is_stopped_;
  }

 private:
  // What a signal whose handler did not raise has cost the call.
  struct Cost {
    int restarts = 0;
    Clock::duration lost{};
  };

  bool may_stop_call(size_t number) const {
    const Cost& cost = costs_[number];
    if (is_mere_notice(number) || cost.restarts >= kMostRestarts) return false;
    return number == SIGINT || (!is_in_handler_ && cost.lost < kMostLostTime);
  }

  const bool is_in_handler_ = nested_handlers > 0;
  std::unique_ptr<WakeupPipe> pipe_;
  std::array<Cost, NSIG> costs_;
  Clock::time_point started_;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<Clock::time_point> next_poll_;
  std::mutex polling_;  // lets one of the kernels' threads at a time use the pipe and `arrived_`
  SignalSet arrived_;
};

SignalWatch::SignalWatch() {
  if (!is_main_thread() || nested_handlers >= kMostNestedHandlers) return;
  if (nested_handlers > 0) {
    listen();
  } else {
    interruption_ = &stop_at_once;
  }
}

SignalWatch::~SignalWatch() = default;

void SignalWatch::listen() {
  if (!listener_) listener_ = std::make_unique<Listener>();
  interruption_ = listener_->start_attempt() ? listener_.get() : nullptr;
}

void SignalWatch::run_handlers(const Interrupted& stop) {
  if (listener_) listener_->end_attempt(stop);
  run_pending_handlers();
  listen();
  // A signal that came just before the pipe was opened has left nothing in it.
  run_pending_handlers();
}

void prepare_for_signals() {
  WakeupPipe::prepare();
  // Whichever thread imports kvx, Python runs pending calls in the one that runs handlers.
  const auto note_main_thread = [](void*) {
    main_thread = pthread_self();
    return 0;
  };
  Py_AddPendingCall(note_main_thread, nullptr);
  pthread_atfork(nullptr, nullptr, [] { main_thread = pthread_self(); });
}

}  // namespace kvx::python
