// The part of XLA's C interface for foreign functions that kvx uses. The tests compare it with
// jaxlib's header. XLA's structs only ever grow at their ends.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvx::xla {

// The earliest version that has all of this.
inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 1;

enum class ExtensionType : int { kMetadata = 1 };
enum class Stage : int { kExecute = 3 };
enum class AttributeType : int { kScalar = 3, kString = 4 };
enum class ErrorCode : int {
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kOutOfRange = 11,
  kInternal = 13,
};
enum class DataType : int {
  kBool = 1,
  kInt8 = 2,
  kInt32 = 4,
  kInt64 = 5,
  kUInt8 = 6,
  kUInt32 = 8,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBFloat16 = 16,
  kFloat8 = 20,
};

struct Error;

struct Extension {
  size_t size;
  ExtensionType type;
  Extension* next;
};

// Most structs start with this.
struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct NewError {
  Header header;
  const char* message;
  ErrorCode code;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*make_error)(NewError*);
};

// A row-major tensor.
struct Buffer {
  Header header;
  DataType dtype;
  void* data;
  int64_t ndim;
  int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* types;
  Buffer** buffers;
};

struct Text {
  const char* bytes;
  size_t size;
};

struct Scalar {
  DataType dtype;
  void* value;
};

struct Attributes {
  Header header;
  int64_t count;
  AttributeType* types;
  Text** names;
  void** values;
};

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  Stage stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

}  // namespace kvx::xla
