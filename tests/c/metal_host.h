/* A host's own calls to Metal, on the emulator. */
#ifndef KVX_TESTS_METAL_HOST_H_
#define KVX_TESTS_METAL_HOST_H_

#include "check.h"

/* Of tests/support/emulators/metal/objects.h. */
typedef struct {
  long max_buffer_bytes, error_code, live_objects, wrapped_buffers, command_buffers, launches;
  long buffers, buffer_bytes, pipelines, waits, barriers, ignored_barrier;
} Controls;

Controls* kvx_emulator_controls(void);
void (*kvx_emulator_method(const void* receiver, const char* selector))(void);
void* MTLCreateSystemDefaultDevice(void);

typedef void* (*Method)(void*, const char*, size_t, size_t, size_t, size_t, size_t);

#define SEND(receiver, selector, ...) \
  ((Method)kvx_emulator_method(receiver, selector))(receiver, selector, __VA_ARGS__)

static inline void* send(void* receiver, const char* selector) {
  return SEND(receiver, selector, 0, 0, 0, 0, 0);
}

static inline void* buffer_of(void* device, const float* rows, size_t bytes) {
  void* const buffer = SEND(device, "newBufferWithLength:options:", bytes, 0, 0, 0, 0);
  if (rows) memcpy(send(buffer, "contents"), rows, bytes);
  return buffer;
}

/* The emulator also takes this in a compute encoder, where it stands for a kernel of the host's. */
static inline void encode_copy(void* encoder, void* to, void* from, size_t start, size_t bytes) {
  SEND(encoder, "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:", (size_t)from, start,
       (size_t)to, 0, bytes);
}

#endif
