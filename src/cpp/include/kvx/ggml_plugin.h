/* kvx's attention for an app that links ggml itself. Link kvx::ggml: see docs/llama-cpp.md. */
#ifndef KVX_GGML_PLUGIN_H_
#define KVX_GGML_PLUGIN_H_

#include <stdbool.h>
#include <stdint.h>

#include "export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Makes kvx serve flash attention in the CPU back ends that ggml makes from now on. Call it before
 * any model is loaded, while no other thread uses ggml. If kvx cannot serve this ggml, it changes
 * nothing, says why on the standard error, and returns false. */
KVX_API bool kvx_ggml_install(void);

/* Counts the attention nodes that kvx has computed so far. */
KVX_API int64_t kvx_ggml_served_nodes(void);

#ifdef __cplusplus
}
#endif

#endif
