/* How the MLX primitive, which is compiled against the user's own MLX, reaches this module.
 * src/hosts/mlx has that primitive. The two are installed together, so this is no public ABI. */
#ifndef KVX_MLX_TABLE_H_
#define KVX_MLX_TABLE_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The tensors of a step. */
enum {
  KVX_MLX_QUERIES,
  KVX_MLX_KEYS,
  KVX_MLX_VALUES,
  KVX_MLX_MASK,
  KVX_MLX_SINK_LOGITS,
  KVX_MLX_OUT,
  KVX_MLX_TENSORS
};

typedef struct kvx_mlx_tensor {
  bool is_given;
  void* data; /* an address or, with an encoder, an id<MTLBuffer> */
  int64_t byte_offset;
  int32_t dtype_code, dtype_bits; /* DLPack's */
  int32_t ndim;
  int64_t shape[4], strides[4];
} kvx_mlx_tensor;

/* MLX's own encoder. Each function returns null, or what went wrong. */
typedef struct kvx_mlx_encoder {
  void* context;
  void* command_buffer;
  const char* (*set_pipeline)(void* context, void* pipeline);
  const char* (*set_bytes)(void* context, const void* bytes, size_t size, int index);
  const char* (*set_buffer)(void* context, void* buffer, int64_t offset, int index);
  const char* (*dispatch)(void* context, const int64_t threadgroups[3], int threads);
  const char* (*barrier)(void* context);
} kvx_mlx_encoder;

typedef struct kvx_mlx_table {
  /* Returns a further handle of a step, which any thread may use and must release. */
  void* (*retain)(const void* step);
  void (*release)(void* step);
  /* Without an encoder, the results are complete when this returns. It returns null, or what went
   * wrong, which lasts until this thread's next call. */
  const char* (*run)(void* step, const kvx_mlx_tensor tensors[KVX_MLX_TENSORS],
                     const kvx_mlx_encoder* encoder);
  /* Says that the step will not run, as its tensors could not be computed. */
  void (*abandon)(void* step, const char* reason);
} kvx_mlx_table;

#endif
