// Calling Objective-C from C++. This defines no symbol that a host's own bindings could clash with.
#pragma once

#include <objc/message.h>
#include <objc/runtime.h>

#include <algorithm>
#include <cstddef>

// These belong to the runtime's ABI, as Clang's document on reference counting describes it.
extern "C" {
void* objc_autoreleasePoolPush();
void objc_autoreleasePoolPop(void* pool);
}

namespace kvx::metal {

using Unsigned = unsigned long;  // NSUInteger

// The values of Metal's enums that kvx uses, under Apple's names.
enum : Unsigned {
  kUTF8StringEncoding = 4,
  kStorageModeShared = 0,
  kResourceStorageModeShared = 0,
  kMathModeSafe = 0,
  kMathFloatingPointFunctionsPrecise = 1,
  kLanguageVersion3_0 = 3 << 16,
  kDataTypeBool = 53,
  kDispatchTypeConcurrent = 1,
  kBarrierScopeBuffers = 1,
  kResourceUsageWrite = 2,
  kCommandBufferStatusCommitted = 2,
  kCommandBufferStatusCompleted = 4,
  kCommandBufferStatusError = 5,
  kCommandBufferErrorTimeout = 2,
  kCommandBufferErrorAccessRevoked = 4,
  kCommandBufferErrorNotPermitted = 7,
  kCommandBufferErrorOutOfMemory = 8,
};

// MTLSize.
struct Size {
  Unsigned width, height, depth;
};

// A string as a template's argument.
template <size_t Length>
struct Name {
  constexpr Name(const char (&given)[Length]) { std::copy_n(given, Length, characters); }
  char characters[Length];
};

template <Name Method>
SEL selector() {
  static const SEL known = sel_registerName(Method.characters);
  return known;
}

// Sends a message. The arguments must have the method's own types, as nothing converts them.
template <Name Method, class Result = void*, class... Arguments>
Result send(void* receiver, Arguments... arguments) {
  using Function = Result (*)(void*, SEL, Arguments...);
  const auto untyped = reinterpret_cast<void (*)()>(objc_msgSend);
  return reinterpret_cast<Function>(untyped)(receiver, selector<Method>(), arguments...);
}

template <Name Method>
bool responds_to(void* object) {
  return send<"respondsToSelector:", bool>(object, selector<Method>());
}

// Metal autoreleases the result of any call whose name does not start with `new`. A caller's thread
// may have no autorelease pool, so each function that makes such a call opens one.
class AutoreleaseScope {
 public:
  AutoreleaseScope() = default;
  AutoreleaseScope(const AutoreleaseScope&) = delete;
  AutoreleaseScope& operator=(const AutoreleaseScope&) = delete;
  ~AutoreleaseScope() { objc_autoreleasePoolPop(pool_); }

 private:
  void* const pool_ = objc_autoreleasePoolPush();
};

}  // namespace kvx::metal
