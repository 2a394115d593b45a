#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "check.h"

namespace test {

// A temporary one.
struct Folder {
  Folder() { CHECK(mkdtemp(path.data())); }
  Folder(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path); }

  std::string operator/(const char* name) const { return path + "/" + name; }
  int64_t entries() const { return std::distance(std::filesystem::directory_iterator(path), {}); }

  std::string path = std::filesystem::temp_directory_path() / "kvx-test-XXXXXX";
};

inline std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_file(const std::string& path, const std::string& bytes) {
  std::filesystem::remove(path);  // some file systems flush a file that is overwritten
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace test
