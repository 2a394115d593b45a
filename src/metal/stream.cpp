#include "metal/stream.h"

#include <algorithm>
#include <cstdio>
#include <iterator>
#include <optional>

#include "base/message.h"
#include "metal/objc.h"

namespace kvx::metal {
namespace {

// Past either of the first two, recorded work runs although no call needs it yet.
constexpr int64_t kMostRecordedBytes = 16 << 20;
constexpr size_t kMostRecordedLaunches = 1024;
constexpr int64_t kKeptStagingBytes = 8 << 20;

const CommandHost* current_host() {
  const NoWait* const request = current_no_wait();
  return request ? request->host : nullptr;
}

// How many of the first launches make one command buffer.
size_t bounded_count(std::span<const Launch> launches) {
  double products = 0;
  for (size_t i = 0; i < launches.size(); ++i) {
    if (i > 0 && launches[i].products > 0 && products + launches[i].products > kMostProducts) {
      return i;
    }
    products += launches[i].products;
  }
  return launches.size();
}

}  // namespace

void Stream::record(Launch launch) {
  check_not_forked();
  release_held();
  recorded_.push_back(std::move(launch));
}

void Stream::hold(Launch launch) {
  check_not_forked();
  held_.push_back(std::move(launch));
}

void Stream::release_held() {
  recorded_.reserve(recorded_.size() + held_.size());
  std::ranges::move(held_, std::back_inserter(recorded_));
  held_.clear();
}

void Stream::forget_call() noexcept {
  recorded_.erase(recorded_.begin() + kept_, recorded_.end());
  held_.clear();
  overwrites_ = false;
  staging_.forget_outputs();
}

void Stream::keep() {
  release_held();
  kept_ = recorded_.size();
  const bool is_full = kept_ > kMostRecordedLaunches || staging_.used_bytes() > kMostRecordedBytes;
  if (is_full && may_wait()) wait();
}

void Stream::finish_store(bool uses_callers_memory) {
  if (!current_no_wait() && !uses_callers_memory) return keep();
  note_overwrite();
  deliver();
}

void Stream::deliver() {
  if (!current_no_wait() || staging_.has_outputs()) return synchronize();
  record_call([&] {
    release_held();
    if (!recorded_.empty()) send(/*is_awaited=*/false);
  });
}

void Stream::wait() {
  record_call([&] {
    check_can_wait();
    release_held();
    if (!recorded_.empty()) send(/*is_awaited=*/true);
    wait_for_sent();
  });
}

void Stream::synchronize() {
  if (!follows_host()) return wait();
  record_call([&] {
    check_can_wait();
    release_held();
    // Even an empty command buffer ends after the host's earlier ones.
    send(/*is_awaited=*/true);
    wait_for_sent();
  });
}

bool Stream::may_wait() const {
  const auto is_committed = [](const Sent& sent) { return sent.submission->is_committed(); };
  return !current_no_wait() && std::ranges::all_of(sent_, is_committed);
}

void Stream::check_can_wait() const {
  if (const CommandHost* const host = current_host(); host && !host->commit) {
    fail<DeviceError>(
        "this call has to wait for the GPU, so it cannot go into the host's command buffer. That "
        "is",
        " so for results on the host, sparse caches, spills, snapshots, planes and the first 32",
        " tokens of kv4. Commit the command buffer, and make this call without one.");
  }
  for (const Sent& sent : sent_) sent.submission->commit();
}

bool Stream::is_claimed_by_another_thread() const {
  return !sent_.empty() && sent_.back().submission->is_left_to_another_thread();
}

// Sends all recorded launches, and at least one command buffer.
void Stream::send(bool is_awaited) {
  const bool has_tokens = kept_ > 0 || overwrites_ ||
                          (!is_awaited && std::ranges::any_of(recorded_, &Launch::stores_tokens));
  overwrites_ = false;
  const CommandHost* const host = current_host();
  for (;;) {
    // Only the host can end a command buffer that it has lent.
    const bool can_split = !host || host->commit;
    send_part(can_split ? bounded_count(recorded_) : recorded_.size(), has_tokens);
    if (recorded_.empty()) break;
    sent_.back().submission->commit();
  }
  if (NoWait* const request = current_no_wait()) request->done = sent_.back().submission;
  staging_.trim(kKeptStagingBytes);
}

void Stream::send_part(size_t count, bool has_tokens) {
  // Once launches are taken, a failure leaves it unknown which of them will run.
  bool has_taken_tokens = false;
  const auto take = [&] {
    const auto end = recorded_.begin() + count;
    std::vector<Launch> part(std::move_iterator(recorded_.begin()), std::move_iterator(end));
    recorded_.erase(recorded_.begin(), end);
    has_taken_tokens = kept_ > 0;
    kept_ -= std::min(kept_, count);
    return part;
  };
  try {
    if (const CommandHost* const host = current_host()) {
      const AutoreleaseScope autorelease;  // for the host's own calls to Metal
      host->lend([&](const OpenCommands& commands) {
        follow_sent(queue_of_open(commands.command_buffer), true);
        auto submission = std::make_shared<const Submission>(commands.command_buffer, host);
        if (sent_.empty() ||
            sent_.back().submission->command_buffer() != submission->command_buffer()) {
          sent_.push_back({std::move(submission), false});
        }
        sent_.back().has_tokens |= has_tokens;
        encode(take(), commands);
      });
    } else {
      const Object queue = host_queue_ ? host_queue_ : shared_queue();
      follow_sent(queue.get(), false);
      sent_.push_back({submit(take(), queue), has_tokens});
    }
  } catch (const std::exception& error) {
    if (has_taken_tokens) lose_planes(error.what());
    throw;
  }
}

// Makes sure that the next command buffer runs after the sent ones. A queue sees to that for those
// that are committed to it, and a host must commit its own in order.
void Stream::follow_sent(void* queue, bool is_host_buffer) {
  if (sent_.empty()) return;
  const bool changes_queue = sent_.back().submission->queue() != queue;
  if (!changes_queue && is_host_buffer) return;
  if (!changes_queue) return sent_.back().submission->commit();
  for (const Sent& sent : sent_) sent.submission->commit();
  while (!sent_.empty()) finish_oldest();
  check_planes();
}

// A failure that cost no tokens is for the call's own maker to report.
void Stream::finish_oldest() {
  const Sent oldest = std::move(sent_.front());
  sent_.pop_front();
  try {
    oldest.submission->wait();
  } catch (const DeviceError& error) {
    if (oldest.has_tokens) lose_planes(error.what());
  }
}

void Stream::wait_for_sent() {
  std::optional<std::string> failure;
  while (!sent_.empty()) {
    try {
      sent_.front().submission->wait();
    } catch (const DeviceError& error) {
      if (!failure) failure = error.what();
    }
    finish_oldest();
  }
  check_planes();
  if (failure) fail<DeviceError>(*failure, aftermath_);
  staging_.fill_outputs();
  staging_.trim(kKeptStagingBytes);
}

void Stream::lose_planes(const char* reason) noexcept {
  if (!are_planes_lost_) std::snprintf(loss_reason_, sizeof loss_reason_, "%s", reason);
  are_planes_lost_ = true;
}

bool Stream::has_lost_planes() {
  while (!sent_.empty() && sent_.front().submission->is_reached()) finish_oldest();
  return are_planes_lost_;
}

void Stream::check_planes() {
  if (!has_lost_planes()) return;
  fail<DeviceError>(loss_reason_, " Stored tokens were lost with it: call cache.clear(),",
                    " and store them again.");
}

void Stream::reset() noexcept {
  kept_ = 0;
  forget_call();
  sent_.clear();
  are_planes_lost_ = false;
}

}  // namespace kvx::metal
