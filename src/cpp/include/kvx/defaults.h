/* The default values of options, written once for C, C++ and Python.
 *
 * These macros are private to kvx's headers. A program gets the values from kvx_*_defaults(), or
 * from a new C++ options struct. An option that is not listed here is off by default. */
#ifndef KVX_DEFAULTS_H_
#define KVX_DEFAULTS_H_

#define KVX_DEFAULT_FORMAT_ "float16"
#define KVX_DEFAULT_DEVICE_ "cpu"
#define KVX_DEFAULT_BLOCK_SIZE_ 16
#define KVX_DEFAULT_MAX_ROLLBACK_ 64

/* These two apply to the layers whose format needs exact tokens. */
#define KVX_DEFAULT_EXACT_FIRST_ 4
#define KVX_DEFAULT_EXACT_LAST_ 32

#define KVX_DEFAULT_ANCHOR_ 0    /* quest */
#define KVX_DEFAULT_RETRIEVAL_ 1 /* one choice of blocks for each KV head */
#define KVX_DEFAULT_ANCHOR_SAMPLES_ 4
#define KVX_DEFAULT_PICK_TOKENS_ 3008
#define KVX_DEFAULT_INIT_TOKENS_ 64
#define KVX_DEFAULT_LOCAL_TOKENS_ 1024
#define KVX_DEFAULT_LAYER_STEP_ 1
#define KVX_DEFAULT_TOKEN_STEP_ 1

/* These are the sketch's. Its budgets only say what a step reads at least. */
#define KVX_DEFAULT_THRESHOLD_ 0.8
#define KVX_DEFAULT_SKETCH_PICK_TOKENS_ 32
#define KVX_DEFAULT_SKETCH_INIT_TOKENS_ 4
#define KVX_DEFAULT_SKETCH_LOCAL_TOKENS_ 32

#define KVX_DEFAULT_PLAN_QUERIES_ 1

#endif
