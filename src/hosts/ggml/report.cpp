#include "hosts/ggml/report.h"

#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace kvx::ggml {
namespace {

std::atomic<int64_t> all_served = 0;
std::atomic<int64_t> all_declined = 0;

void tell_launcher(const char* event) {
  const char* const path = std::getenv("KVX_GGML_REPORT");
  std::FILE* const file = path ? std::fopen(path, "a") : nullptr;
  if (!file) return;
  std::fprintf(file, "%s\n", event);
  std::fclose(file);
}

void print_counts() {
  std::fprintf(stderr, "kvx: served %" PRId64 " attention nodes, and left %" PRId64 " to ggml.\n",
               all_served.load(), all_declined.load());
}

void print_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    std::fprintf(stderr, "kvx: attention failed, and so does its graph: %s\n", caught.what());
  }
}

}  // namespace

bool is_switched_on(const char* variable) {
  const char* const value = std::getenv(variable);
  return value && value != std::string_view("") && value != std::string_view("0");
}

void report_active(const char* release) noexcept {
  tell_launcher("active");
  if (!is_switched_on("KVX_GGML_VERBOSE")) return;
  std::fprintf(stderr, "kvx: serving flash attention on the CPU for ggml %s.\n", release);
  std::atexit(print_counts);
}

void report_refusal(const char* release, const char* reason) noexcept {
  tell_launcher("refused");
  std::fprintf(stderr, "kvx: leaving attention to ggml%s%s: %s.\n", release ? " " : "",
               release ? release : "", reason);
}

void report_graph(const Outcome& outcome) noexcept {
  if (outcome.served > 0 && all_served.fetch_add(outcome.served) == 0) tell_launcher("served");
  if (outcome.declined > 0 && all_declined.fetch_add(outcome.declined) == 0) {
    tell_launcher("declined");
    std::fprintf(stderr, "kvx: leaving an attention node, and any like it, to ggml: %s.\n",
                 outcome.why_declined.c_str());
  }
  if (outcome.error) print_error(outcome.error);
}

int64_t served_nodes() { return all_served; }

}  // namespace kvx::ggml
