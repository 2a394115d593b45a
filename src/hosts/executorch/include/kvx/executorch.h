// kvx's attention kernel for ExecuTorch. Linking kvx::executorch registers it, so a program needs
// this header only to learn whether the kernel ran.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Counts the attention calls that kvx has served, in all threads.
__attribute__((visibility("default"))) uint64_t kvx_executorch_calls(void);

#ifdef __cplusplus
}
#endif
