/* The host's own command queue and buffers, on the emulator. */
#include "metal_host.h"

/* Rows that the host's committed work is still to write. */
static DLTensor being_made(void* device, void* queue, const float* rows, int64_t* shape) {
  const size_t bytes = shape[0] * ROW * sizeof(float);
  void *const source = buffer_of(device, rows, bytes), *const made = buffer_of(device, NULL, bytes);
  void* const commands = send(queue, "commandBuffer");
  void* const encoder = send(commands, "blitCommandEncoder");
  encode_copy(encoder, made, source, 0, bytes);
  send(encoder, "endEncoding");
  send(commands, "commit");
  return (DLTensor){made, {kDLMetal, 0}, 3, FLOAT32, shape, NULL, 0};
}

int main(void) {
  void* const pool = send("NSAutoreleasePool", "alloc");
  void* const device = MTLCreateSystemDefaultDevice();
  kvx_cache_options options = one_layer("float32");
  options.device = "metal";
  options.metal_queue = send(device, "newCommandQueue");
  const Filled own = fill(options, 0);

  const DLTensor k = being_made(device, options.metal_queue, KEYS, (int64_t[]){3, HEADS, DIM});
  OK(kvx_sequence_append(own.sequence, 0, &k, ROWS(VALUES, 3)));
  CHECK(holds(own.sequence, 0, 3, 1e-5));
  const DLTensor q = being_made(device, options.metal_queue, QUERIES, (int64_t[]){1, HEADS, DIM});
  OK(kvx_sequence_attend(own.sequence, 0, &q, &q, NULL));
  CHECK(distance(send(q.data, "contents"), 0, 3) < 1e-5);

  kvx_planes key_planes = {.size = sizeof key_planes}, value_planes = key_planes;
  OK(kvx_cache_planes(own.cache, 0, &key_planes, &value_planes));
  CHECK(key_planes.codes->dl_tensor.device.device_type == kDLMetal);
  CHECK(!memcmp(send(key_planes.codes->dl_tensor.data, "contents"), KEYS, 3 * ROW * sizeof(float)));
  kvx_tensor_free(key_planes.codes);
  kvx_tensor_free(value_planes.codes);
  drop(own);
  send(pool, "release");
  puts("ok");
  return 0;
}
