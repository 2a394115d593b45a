// Replacing a file so that a crash leaves either the old one or the new one.
#pragma once

#include <optional>
#include <string>

#include "base/file.h"

namespace kvx {

// A new file that takes the place of `path` on `commit`, and otherwise leaves no trace.
class Replacement {
 public:
  explicit Replacement(const std::string& path);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  File& file() { return *file_; }
  void commit();

 private:
  void link_to_temporary_path();

  std::string path_;
  std::string folder_;
  std::string temporary_path_;  // empty while the new file has no name
  std::optional<File> file_;
};

}  // namespace kvx
