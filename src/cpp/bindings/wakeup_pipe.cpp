#include "bindings/wakeup_pipe.h"

#include <fcntl.h>
#include <unistd.h>

#include <optional>
#include <span>
#include <utility>

namespace kvx::python {
namespace {

namespace nb = nanobind;

// This is never freed, and is found early as nothing can be imported while Python exits.
PyObject* set_wakeup_fd = nullptr;

// Returns the descriptor that Python had, or nothing if it refuses the new one.
std::optional<int> swap_wakeup_descriptor(int descriptor) noexcept {
  const nb::error_scope pending_error;
  const nb::object earlier = nb::steal(PyObject_CallFunction(set_wakeup_fd, "i", descriptor));
  if (earlier.is_valid()) return static_cast<int>(PyLong_AsLong(earlier.ptr()));
  PyErr_Clear();
  return std::nullopt;
}

}  // namespace

void WakeupPipe::prepare() {
  set_wakeup_fd = nb::object(nb::module_::import_("signal").attr("set_wakeup_fd")).release().ptr();
  // The call that installed a pipe does not go on in a child that another thread has forked.
  const nb::object uninstall_all = nb::cpp_function([] {
    while (newest_) newest_->uninstall();
  });
  nb::module_::import_("os").attr("register_at_fork")(nb::arg("after_in_child") = uninstall_all);
}

std::unique_ptr<WakeupPipe> WakeupPipe::open() {
  std::unique_ptr<WakeupPipe> made(new WakeupPipe);
  int ends[2];
  if (pipe(ends) != 0) return nullptr;
  made->reading_end_ = ends[0];
  made->writing_end_ = ends[1];
  for (const int end : ends) {
    fcntl(end, F_SETFL, O_NONBLOCK);
    fcntl(end, F_SETFD, FD_CLOEXEC);
  }
  const std::optional<int> earlier = swap_wakeup_descriptor(made->writing_end_);
  if (!earlier) return nullptr;
  made->earlier_descriptor_ = *earlier;
  made->is_installed_ = true;
  made->older_ = std::exchange(newest_, made.get());
  return made;
}

void WakeupPipe::uninstall() noexcept {
  // Python refuses the earlier descriptor if its owner has closed it since.
  if (!swap_wakeup_descriptor(earlier_descriptor_)) swap_wakeup_descriptor(-1);
  is_installed_ = false;
  newest_ = older_;
}

WakeupPipe::~WakeupPipe() {
  if (is_installed_) {
    uninstall();
    read();
  }
  if (reading_end_ < 0) return;
  close(writing_end_);
  close(reading_end_);
}

SignalSet WakeupPipe::read() noexcept {
  SignalSet signals;
  unsigned char numbers[256];
  for (;;) {
    const ssize_t count = ::read(reading_end_, numbers, sizeof(numbers));
    if (count <= 0) return signals;
    for (const unsigned char number : std::span(numbers, count)) {
      if (number < signals.size()) signals[number] = true;
    }
    if (earlier_descriptor_ < 0) continue;
    // Python too drops the numbers that a full descriptor does not take.
    [[maybe_unused]] const ssize_t written = write(earlier_descriptor_, numbers, count);
  }
}

}  // namespace kvx::python
