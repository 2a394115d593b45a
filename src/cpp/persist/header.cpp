#include "persist/header.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "backend/limits.h"
#include "base/checksum.h"
#include "base/message.h"

namespace kvx::persist {
namespace {

// A file is written in the earliest version that can hold it.
constexpr char kPlainVersion[] = "1";
constexpr char kStateVersion[] = "2";
// The header's checksum follows these words, and covers all bytes after itself.
constexpr std::string_view kOpening = R"({"__metadata__":{"header_checksum":")";
constexpr size_t kLengthBytes = 8;
constexpr size_t kHexDigits = 16;
constexpr std::pair<std::string_view, DType> kTypes[] = {
    {"I64", kInt64}, {"F32", kFloat32}, {"F16", kFloat16},   {"BF16", kBFloat16},
    {"I8", kInt8},   {"U8", kUInt8},    {"F8_E4M3", kFloat8}};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail<SnapshotError>(parts...);
}

std::string hex(uint64_t number) {
  return text(std::setbase(16), std::setw(kHexDigits), std::setfill('0'), number);
}

std::string header_checksum(std::string_view json) {
  json.remove_prefix(kOpening.size() + kHexDigits);
  return hex(Checksum().add(json.data(), json.size()).value());
}

std::string json_string(const std::string& words) {
  try {
    return nlohmann::json(words).dump();
  } catch (const nlohmann::json::type_error&) {
    fail("save: the model_id or the metadata is not valid UTF-8. Give text that is.");
  }
}

// Takes only what a safetensors header may hold, so nesting and memory stay bounded. A handler
// that returns false ends the parse.
class Reader final : public nlohmann::json::json_sax_t {
 public:
  explicit Reader(Header& header) : header_(header) {}

  bool start_object(size_t) override {
    ++depth_;
    if (depth_ == 2 && !in_metadata()) {
      header_.entries.push_back(
          {.name = outer_key_, .dtype = kUnknownType, .begin = kUnset, .end = kUnset});
    }
    return depth_ <= 2;
  }
  bool end_object() override { return leave(); }
  bool key(std::string& name) override {
    std::string& key = depth_ == 1 ? outer_key_ : inner_key_;
    key = std::move(name);
    return true;
  }
  bool string(std::string& value) override {
    if (depth_ != 2) return false;
    if (in_metadata()) return header_.metadata.emplace(inner_key_, std::move(value)).second;
    for (const auto& [name, dtype] : kTypes) {
      if (name == value) header_.entries.back().dtype = dtype;
    }
    return inner_key_ == "dtype";
  }
  bool start_array(size_t) override {
    ++depth_;
    return depth_ == 3 && !in_metadata() && (inner_key_ == "shape" || inner_key_ == "data_offsets");
  }
  bool end_array() override { return leave(); }
  bool number_unsigned(uint64_t number) override {
    if (depth_ != 3 || number > INT64_MAX / 2) return false;
    Entry& entry = header_.entries.back();
    if (inner_key_ == "shape") {
      entry.shape.push_back(number);
      return entry.shape.size() <= Tensor::kMaxAxes;
    }
    int64_t& offset = entry.begin == kUnset ? entry.begin : entry.end;
    if (offset != kUnset) return false;
    offset = number;
    return true;
  }

  bool null() override { return false; }
  bool boolean(bool) override { return false; }
  bool number_integer(int64_t) override { return false; }
  bool number_float(double, const std::string&) override { return false; }
  bool binary(binary_t&) override { return false; }
  bool parse_error(size_t, const std::string&, const nlohmann::json::exception&) override {
    return false;
  }

 private:
  static constexpr DType kUnknownType{0, 0};
  static constexpr int64_t kUnset = -1;

  bool leave() {
    --depth_;
    return true;
  }
  bool in_metadata() const { return outer_key_ == "__metadata__"; }

  Header& header_;
  int depth_ = 0;
  std::string outer_key_;
  std::string inner_key_;
};

std::string read_json(const File& file) {
  if (!file.is_regular()) refuse("it is not a plain file. Name a file that save wrote.");
  const int64_t size = file.size();
  char start[kLengthBytes + 1] = {};
  if (size >= std::ssize(start)) file.read(0, start, sizeof start);
  if (start[kLengthBytes] != '{') {
    refuse("it has ", size, " bytes and does not start as a safetensors file does, so it is",
           " damaged or no snapshot.");
  }
  uint64_t length;
  std::memcpy(&length, start, sizeof length);
  if (length > static_cast<uint64_t>(std::min<int64_t>(size - kLengthBytes, kMaxHeaderBytes))) {
    refuse("it is cut short or damaged: its header claims ", length, " bytes, the file has ", size,
           " and a header's limit is ", kMaxHeaderBytes, ".");
  }
  std::string json(length, '\0');
  file.read(kLengthBytes, json.data(), length);
  return json;
}

void check_offsets(const Header& header, int64_t file_size) {
  int64_t end = 0;
  for (const Entry& entry : header.entries) {
    int64_t bytes = entry.dtype.bytes();
    bool bad = bytes == 0;
    for (const int64_t size : entry.shape) bad |= __builtin_mul_overflow(bytes, size, &bytes);
    if (bad || entry.begin != end || entry.end - entry.begin != bytes) {
      refuse("it is damaged: the dtype, shape and place of the tensor ", shown_text(entry.name),
             " do not agree.");
    }
    end = entry.end;
  }
  if (header.data_start + end != file_size) {
    refuse("it is ", header.data_start + end > file_size ? "cut short" : "damaged", ": it has ",
           file_size, " bytes, but its header describes ", header.data_start + end, ".");
  }
}

}  // namespace

std::string shown_text(const std::string& words) {
  constexpr size_t kMost = 200;
  std::string shown = words.substr(0, kMost);
  std::ranges::replace_if(shown, [](unsigned char byte) { return byte < ' '; }, '?');
  return text("'", shown, words.size() > kMost ? "...'" : "'");
}

std::string encode_header(const Header& header) {
  const bool has_state = std::ranges::count(header.entries, kStateName, &Entry::name) > 0;
  const char* const version = has_state ? kStateVersion : kPlainVersion;
  std::string json = text(kOpening, hex(0), R"(","kvx_snapshot":")", version, "\"");
  for (const auto& [name, value] : header.metadata) {
    json += text(",", json_string(name), ":", json_string(value));
  }
  json += R"(,"checksums":")";
  for (const Entry& entry : header.entries) json += hex(entry.checksum);
  json += "\"}";
  for (const Entry& entry : header.entries) {
    const auto type = std::ranges::find(kTypes, entry.dtype, [](auto& row) { return row.second; });
    json += text(",\"", entry.name, R"(":{"dtype":")", type->first, R"(","shape":[)");
    for (const int64_t size : entry.shape) json += text(size, ",");
    json.back() = ']';
    json += text(R"(,"data_offsets":[)", entry.begin, ",", entry.end, "]}");
  }
  json += "}";
  const uint64_t length = round_up(json.size(), 8);
  if (length > kMaxHeaderBytes) {
    refuse("its header would have ", length, " bytes, but the limit is ", kMaxHeaderBytes,
           ". Use less metadata, or fewer static scales.");
  }
  json.resize(length, ' ');
  json.replace(kOpening.size(), kHexDigits, header_checksum(json));
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json;
}

Header read_header(const File& file) {
  const std::string json = read_json(file);
  Header header;
  header.data_start = kLengthBytes + json.size();
  if (Reader reader(header); !nlohmann::json::sax_parse(json, &reader)) {
    refuse("its header is not that of a safetensors file, so it is damaged or no snapshot.");
  }
  const auto version = header.metadata.find("kvx_snapshot");
  if (version == header.metadata.end()) {
    refuse("it is a safetensors file, but has no kvx_snapshot version. Name one that save wrote.");
  }
  if (version->second != kPlainVersion && version->second != kStateVersion) {
    refuse("it has format version ", shown_text(version->second), ", and this kvx reads up to ",
           kStateVersion, ". Upgrade kvx.");
  }
  if (!json.starts_with(kOpening) || json.size() < kOpening.size() + kHexDigits ||
      json.substr(kOpening.size(), kHexDigits) != header_checksum(json)) {
    refuse("it is damaged: its header does not match its checksum.");
  }
  check_offsets(header, file.size());
  const std::string checksums = std::move(header.metadata["checksums"]);
  if (checksums.size() != kHexDigits * header.entries.size()) {
    refuse("it is damaged: it lacks a checksum for each tensor.");
  }
  const char* digits = checksums.data();
  for (Entry& entry : header.entries) {
    std::from_chars(digits, digits + kHexDigits, entry.checksum, 16);
    digits += kHexDigits;
  }
  header.metadata.erase("checksums");
  header.metadata.erase("header_checksum");
  return header;
}

}  // namespace kvx::persist
