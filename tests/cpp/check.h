// A test is a function that throws. There is no framework, so that it cross-compiles anywhere.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/message.h"

namespace test {

inline std::vector<std::pair<std::string, std::function<void()>>>& all() {
  static std::vector<std::pair<std::string, std::function<void()>>> tests;
  return tests;
}

}  // namespace test

#define TEST(name)                                                                    \
  static void name();                                                                 \
  static const bool name##_is_listed = (test::all().emplace_back(#name, name), true); \
  static void name()

// Further arguments are printed if the condition fails.
#define CHECK(condition, ...)                                                    \
  do {                                                                           \
    if (condition) break;                                                        \
    kvx::fail<std::logic_error>(__FILE__, ":", __LINE__,                         \
                                ": " #condition " " __VA_OPT__(, ) __VA_ARGS__); \
  } while (false)
