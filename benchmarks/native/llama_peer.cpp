// llama.cpp's decoding loop, as llama-bench runs it, for benchmarks/llama_plugin.py. A context
// that is made before the plug-in is loaded stays stock, so one process can time both in turns.
#include <ggml-backend.h>
#include <llama.h>

#include <cstdint>
#include <cstring>
#include <vector>

extern "C" {

llama_model* peer_load(const char* path) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  return llama_model_load_from_file(path, llama_model_default_params());
}

int peer_vocabulary(llama_model* model) {
  return llama_vocab_n_tokens(llama_model_get_vocab(model));
}

bool peer_load_plugin(const char* path) { return ggml_backend_load(path); }

llama_context* peer_context(llama_model* model, const char* type_name, int tokens, int threads) {
  llama_context_params options = llama_context_default_params();
  options.n_ctx = tokens;
  options.n_threads = threads;
  options.n_threads_batch = threads;
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    if (std::strcmp(ggml_type_name(type), type_name) != 0) continue;
    options.type_k = type;
    options.type_v = type;
    return llama_init_from_model(model, options);
  }
  return nullptr;
}

// Feeds the tokens, `step` at a time, after the first `depth`. Returns the last one's logits.
const float* peer_feed(llama_context* context, int depth, int32_t* tokens, int count, int step) {
  llama_memory_seq_rm(llama_get_memory(context), 0, depth, -1);
  for (int done = 0; done < count; done += step) {
    if (llama_decode(context, llama_batch_get_one(tokens + done, step)) != 0) return nullptr;
    llama_synchronize(context);
  }
  return llama_get_logits_ith(context, -1);
}

bool peer_copy_cache(llama_context* to, llama_context* from) {
  std::vector<uint8_t> state(llama_state_seq_get_size(from, 0));
  llama_state_seq_get_data(from, state.data(), state.size(), 0);
  return llama_state_seq_set_data(to, state.data(), state.size(), 0) > 0;
}
}
