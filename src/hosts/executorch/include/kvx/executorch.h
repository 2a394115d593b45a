// kvx's attention kernel for ExecuTorch. Linking kvx::executorch registers it, so a program needs
// this header only to learn whether the kernel ran.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Counts the attention nodes that kvx has computed so far, in all threads.
__attribute__((visibility("default"))) int64_t kvx_executorch_served_nodes(void);

#ifdef __cplusplus
}
#endif
