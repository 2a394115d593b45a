/* Steps in the host's own command buffers, on the emulator. The argument names the test. */
#include "metal_host.h"

enum { LAYERS = 2, ROW_BYTES = ROW * sizeof(float), PROMPT = 40, MOST_NEW = 256 };

typedef struct {
  const char* name;
  double tolerance;
} Format;

static const Format kFormats[] = {{"float16", 1e-3}, {"int8", 3e-3}, {"kv4", 5e-2}};

static Controls* gpu;
static void *device, *queue;
static void *all_queries, *all_keys, *all_values;

/* An engine whose kernels make each step's tensors, and use its result. */
typedef struct {
  Filled own;
  int begin, end; /* Layer i holds the tokens [begin + i, end + i) of KEYS and VALUES. */
  bool lends_encoder;
  void *commands, *encoder;
  void *q[LAYERS], *k[LAYERS], *v[LAYERS], *out[LAYERS], *used[LAYERS];
} Engine;

static kvx_cache_options two_layers(const char* format) {
  static kvx_layer_options layers[LAYERS];
  for (int i = 0; i < LAYERS; ++i) layers[i] = kvx_layer_defaults(HEADS, DIM);
  kvx_cache_options options = kvx_cache_defaults(LAYERS, layers);
  options.format = format;
  options.device = "metal";
  return options;
}

static Engine start(const char* format, int begin, int tokens, bool lends_encoder) {
  Engine engine = {.begin = begin, .end = begin + tokens, .lends_encoder = lends_encoder};
  const kvx_cache_options options = two_layers(format);
  OK(kvx_cache_create(&options, &engine.own.cache));
  OK(kvx_sequence_create(engine.own.cache, &engine.own.sequence));
  for (int i = 0; i < LAYERS; ++i) {
    OK(kvx_sequence_append(engine.own.sequence, i, ROWS(KEYS + (begin + i) * ROW, tokens),
                           ROWS(VALUES + (begin + i) * ROW, tokens)));
    void** const buffers[] = {engine.q, engine.k, engine.v, engine.out, engine.used};
    for (int role = 0; role < 5; ++role) {
      buffers[role][i] = buffer_of(device, NULL, MOST_NEW * ROW_BYTES);
    }
  }
  if (tokens > 0) CHECK(holds(engine.own.sequence, begin, engine.end, 0.1));
  return engine;
}

static void open_encoder(Engine* engine) {
  const size_t concurrent = 1;
  engine->encoder =
      SEND(engine->commands, "computeCommandEncoderWithDispatchType:", concurrent, 0, 0, 0, 0);
}

static void open_commands(Engine* engine) {
  engine->commands = send(queue, "commandBufferWithUnretainedReferences");
  open_encoder(engine);
  OK(kvx_set_metal_commands(engine->commands, engine->lends_encoder ? engine->encoder : NULL));
}

static void commit(Engine* engine) {
  OK(kvx_set_metal_commands(NULL, NULL));
  send(engine->encoder, "endEncoding");
  send(engine->commands, "commit");
}

static void run(Engine* engine) {
  commit(engine);
  send(engine->commands, "waitUntilCompleted");
}

/* The host puts no barrier between its own kernels and kvx's. */
static kvx_status encode_layer(Engine* engine, int layer, int tokens) {
  const size_t start = (engine->end + layer) * ROW_BYTES, bytes = tokens * ROW_BYTES;
  encode_copy(engine->encoder, engine->q[layer], all_queries, 0, bytes);
  encode_copy(engine->encoder, engine->k[layer], all_keys, start, bytes);
  encode_copy(engine->encoder, engine->v[layer], all_values, start, bytes);
  int64_t shape[] = {tokens, HEADS, DIM};
  const DLTensor q = {engine->q[layer], {kDLMetal, 0}, 3, FLOAT32, shape, NULL, 0};
  DLTensor k = q, v = q, out = q;
  k.data = engine->k[layer];
  v.data = engine->v[layer];
  out.data = engine->out[layer];
  kvx_attend_options options = kvx_attend_defaults();
  options.k = &k;
  options.v = &v;
  if (!engine->lends_encoder) send(engine->encoder, "endEncoding");
  const kvx_status status = kvx_sequence_attend(engine->own.sequence, layer, &q, &out, &options);
  if (!engine->lends_encoder) open_encoder(engine);
  encode_copy(engine->encoder, engine->used[layer], out.data, bytes - ROW_BYTES, ROW_BYTES);
  return status;
}

static void encode_step(Engine* engine, int tokens) {
  for (int layer = 0; layer < LAYERS; ++layer) OK(encode_layer(engine, layer, tokens));
  engine->end += tokens;
}

/* How far the last query's result is from the float64 model's, in the worst layer. */
static double error_of(const Engine* engine) {
  double worst = 0;
  for (int layer = 0; layer < LAYERS; ++layer) {
    const double error =
        distance(send(engine->used[layer], "contents"), engine->begin + layer, engine->end + layer);
    if (error > worst) worst = error;
  }
  return worst;
}

/* Its 70 steps complete several of kv4's cohorts, and fill several blocks. */
static void steady_decoding(Format format, bool lends_encoder) {
  Engine engine = start(format.name, 0, PROMPT, lends_encoder);
  OK(kvx_cache_reserve(engine.own.cache, 256));
  const int warm_up = 35;
  for (int step = 0; step < warm_up + 70; ++step) {
    open_commands(&engine);
    const Controls before = *gpu;
    encode_step(&engine, 1);
    CHECK(gpu->waits == before.waits && gpu->command_buffers == before.command_buffers);
    if (step >= warm_up) {
      CHECK(gpu->buffers == before.buffers && gpu->pipelines == before.pipelines);
      CHECK(gpu->launches - before.launches <= 2 * LAYERS);
    }
    run(&engine);
    CHECK(error_of(&engine) < format.tolerance);
  }
  drop(engine.own);
}

/* Nothing runs until the end, by when the planes have moved several times and the cache is gone. */
static void growth(Format format, bool lends_encoder) {
  Engine engine = start(format.name, 0, PROMPT, lends_encoder);
  const Controls before = *gpu;
  for (int step = 0; step < 4; ++step) {
    open_commands(&engine);
    encode_step(&engine, step < 3 ? MOST_NEW : 1);
    commit(&engine);
  }
  CHECK(gpu->wrapped_buffers > before.wrapped_buffers);
  drop(engine.own);
  CHECK(gpu->waits == before.waits);
  send(engine.commands, "waitUntilCompleted");
  CHECK(error_of(&engine) < format.tolerance);
}

/* What a step has to do before it stores its tokens. */
typedef enum { NOTHING, COPY_A_BLOCK, COPY_THE_PLANES } Preparation;

typedef struct {
  int prompt, tokens;
  Preparation preparation;
} Step;

/* All that a step leaves behind. */
typedef struct {
  float out[LAYERS][MOST_NEW * ROW], used[LAYERS][ROW], later[LAYERS][ROW];
} Outcome;

/* Returns the number of its barriers. */
static long take_step(Format format, Step step, int begin, long ignored, Outcome* outcome) {
  Engine engine = start(format.name, begin, step.prompt, true);
  if (step.preparation != COPY_THE_PLANES) OK(kvx_cache_reserve(engine.own.cache, 1024));
  /* A fork's tokens make the planes of exact copies grow, which have no reserve. */
  kvx_sequence* fork;
  OK(kvx_sequence_fork(engine.own.sequence, &fork));
  for (int layer = 0; layer < LAYERS; ++layer) {
    OK(kvx_sequence_append(fork, layer, ROWS(QUERIES, 8), ROWS(QUERIES, 8)));
  }
  if (step.preparation != COPY_A_BLOCK) OK(kvx_sequence_truncate(fork, 0));
  CHECK(holds(engine.own.sequence, begin, engine.end, 0.1));

  const long first = gpu->barriers;
  gpu->ignored_barrier = ignored < 0 ? -1 : first + ignored;
  open_commands(&engine);
  encode_step(&engine, step.tokens);
  const long barriers = gpu->barriers - first;
  run(&engine);
  gpu->ignored_barrier = -1;
  if (ignored < 0) CHECK(error_of(&engine) < format.tolerance);

  memset(outcome, 0, sizeof *outcome);
  for (int layer = 0; layer < LAYERS; ++layer) {
    memcpy(outcome->out[layer], send(engine.out[layer], "contents"), step.tokens * ROW_BYTES);
    memcpy(outcome->used[layer], send(engine.used[layer], "contents"), ROW_BYTES);
    OK(kvx_sequence_attend(engine.own.sequence, layer, ROWS(QUERIES, 1),
                           ROWS(outcome->later[layer], 1), NULL));
  }
  OK(kvx_sequence_free(fork));
  drop(engine.own);
  return barriers;
}

/* Each run has other tokens than the one before, so that no reused buffer holds its answer. */
static void every_barrier_is_needed(Format format, bool lends_encoder) {
  const Step steps[] = {{PROMPT, 1, NOTHING},      {63, 1, NOTHING},
                        {PROMPT, 4, NOTHING},      {PROMPT, 60, NOTHING},
                        {PROMPT, 1, COPY_A_BLOCK}, {PROMPT, MOST_NEW, COPY_THE_PLANES}};
  if (!lends_encoder) return;
  for (size_t i = 0; i < sizeof steps / sizeof *steps; ++i) {
    /* kvx orders launches by whole buffers. In these steps of kv4's, some only share one. */
    const bool is_decode = steps[i].tokens <= 8 && steps[i].preparation == NOTHING;
    if (strcmp(format.name, "kv4") == 0 && !is_decode) continue;
    static Outcome right, broken;
    const long barriers = take_step(format, steps[i], 0, -1, &right);
    CHECK(barriers >= 3 * LAYERS);
    /* A copy uses no tensor of the host's, so only the barrier after it has to part the two. */
    for (long ignored = steps[i].preparation != NOTHING; ignored < barriers; ++ignored) {
      take_step(format, steps[i], 2 + 2 * (int)ignored, ignored, &broken);
      take_step(format, steps[i], 2 + 2 * (int)ignored, -1, &right);
      if (memcmp(&right, &broken, sizeof right) != 0) continue;
      printf("%s, step %zu: barrier %ld of %ld is not needed\n", format.name, i, ignored, barriers);
    }
  }
}

static void compiling_ahead(Format format, bool lends_encoder) {
  const kvx_cache_options options = two_layers(format.name);
  kvx_cache* cache;
  OK(kvx_cache_create(&options, &cache));
  for (int queries = 1; queries <= PROMPT; queries += PROMPT - 1) {
    const kvx_compile_options steps = kvx_compile_defaults(HEADS, queries);
    OK(kvx_cache_compile(cache, &steps));
  }
  const kvx_compile_options odd = kvx_compile_defaults(HEADS + 1, 1);
  FAILS(KVX_ERROR_VALUE, "query_heads is 3", kvx_cache_compile(cache, &odd));
  OK(kvx_cache_free(cache));

  const long pipelines = gpu->pipelines;
  Engine engine = start(format.name, 0, PROMPT, lends_encoder);
  open_commands(&engine);
  for (int step = 0; step < 30; ++step) encode_step(&engine, step % 10 ? 1 : PROMPT);
  run(&engine);
  CHECK(gpu->pipelines == pipelines && error_of(&engine) < format.tolerance);
  drop(engine.own);
}

static void listing_buffers(Format format, bool lends_encoder) {
  enum { ROOM = 64 };
  Engine engine = start(format.name, 0, PROMPT, lends_encoder);
  kvx_tensor* buffers[ROOM];
  int64_t count, all;
  OK(kvx_cache_metal_buffers(engine.own.cache, NULL, 0, &all));
  OK(kvx_cache_metal_buffers(engine.own.cache, buffers, ROOM, &count));
  CHECK(count == all && count <= ROOM);

  kvx_planes keys = {.size = sizeof keys}, values = keys;
  OK(kvx_cache_planes(engine.own.cache, LAYERS - 1, &keys, &values));
  kvx_tensor* const planes[] = {keys.codes, keys.scales, values.codes, values.scales};
  for (int plane = 0; plane < 4; ++plane) {
    if (!planes[plane]) continue;
    int found = 0;
    for (int i = 0; i < count; ++i) {
      found += buffers[i]->dl_tensor.data == planes[plane]->dl_tensor.data;
    }
    CHECK(found == 1);
    kvx_tensor_free(planes[plane]);
  }
  for (int i = 0; i < count; ++i) kvx_tensor_free(buffers[i]);
  drop(engine.own);
}

static void refusals(Format format, bool lends_encoder) {
  Engine engine = start(format.name, 0, PROMPT, lends_encoder);
  float out[ROW];
  FAILS(KVX_ERROR_VALUE, "command buffer", kvx_set_metal_commands(NULL, queue));

  open_commands(&engine);
  kvx_attend_options options = kvx_attend_defaults();
  options.k = options.v = ROWS(QUERIES, 1);
  FAILS(KVX_ERROR_DEVICE, "has to wait for the GPU",
        kvx_sequence_attend(engine.own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), &options));
  const DLTensor pool = {engine.k[0], {kDLMetal, 0}, 2, FLOAT32, (int64_t[]){4, ROW}, NULL, 0};
  const DLTensor slots = {engine.v[0], {kDLMetal, 0}, 1, {kDLInt, 32, 1}, (int64_t[]){1}, NULL, 0};
  FAILS(KVX_ERROR_VALUE, "tensors on the host", kvx_ops_copy_slots(&pool, 1, &slots, LIST(0)));
  encode_step(&engine, 1);
  OK(kvx_set_metal_commands(NULL, NULL));
  FAILS(KVX_ERROR_DEVICE, "not committed",
        kvx_sequence_attend(engine.own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), &options));
  commit(&engine);
  FAILS(KVX_ERROR_VALUE, "has been committed", kvx_set_metal_commands(engine.commands, NULL));
  /* A call that waits comes after the committed steps, although it has another queue. */
  CHECK(holds(engine.own.sequence, 0, PROMPT + 1, format.tolerance));
  CHECK(length_of(engine.own.sequence) == PROMPT + 1 && error_of(&engine) < format.tolerance);

  open_commands(&engine);
  encode_step(&engine, 1);
  gpu->error_code = 4;
  run(&engine);
  FAILS(KVX_ERROR_DEVICE, "tokens were lost",
        kvx_sequence_attend(engine.own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), NULL));
  drop(engine.own);

  /* The host makes kv4's frame from the first tokens. */
  engine = start(format.name, 0, 0, lends_encoder);
  open_commands(&engine);
  if (strcmp(format.name, "kv4") == 0) {
    FAILS(KVX_ERROR_DEVICE, "first 32", encode_layer(&engine, 0, PROMPT));
    CHECK(length_of(engine.own.sequence) == 0);
    run(&engine);
  } else {
    encode_step(&engine, PROMPT);
    run(&engine);
    CHECK(error_of(&engine) < format.tolerance);
  }
  drop(engine.own);
}

int main(int count, char** arguments) {
#define TEST(function)  \
  {                     \
    #function, function \
  }
  const struct {
    const char* name;
    void (*run)(Format, bool);
  } tests[] = {TEST(steady_decoding), TEST(growth),          TEST(every_barrier_is_needed),
               TEST(compiling_ahead), TEST(listing_buffers), TEST(refusals)};

  void* const pool = send("NSAutoreleasePool", "alloc");
  gpu = kvx_emulator_controls();
  device = MTLCreateSystemDefaultDevice();
  queue = send(device, "newCommandQueue");
  all_keys = buffer_of(device, KEYS, MOST_TOKENS * ROW_BYTES);
  all_values = buffer_of(device, VALUES, MOST_TOKENS * ROW_BYTES);
  /* All queries are the one that `distance` knows. */
  all_queries = buffer_of(device, NULL, MOST_NEW * ROW_BYTES);
  float* const queries = send(all_queries, "contents");
  for (int token = 0; token < MOST_NEW; ++token) memcpy(queries + token * ROW, QUERIES, ROW_BYTES);

  for (size_t i = 0; i < sizeof tests / sizeof *tests; ++i) {
    if (count > 1 && strcmp(arguments[1], tests[i].name) != 0) continue;
    for (size_t format = 0; format < sizeof kFormats / sizeof *kFormats; ++format) {
      tests[i].run(kFormats[format], true);
      tests[i].run(kFormats[format], false);
    }
    puts("ok");
  }
  send(pool, "release");
  return 0;
}
