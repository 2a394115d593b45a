// Sequences.
#include "cache/private_api.h"
#include "capi/attend_arguments.h"
#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

kvx_status kvx_sequence_create(kvx_cache* cache, kvx_sequence** sequence) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_handle(sequence, [&] { return call.object(cache)->sequence(); });
  });
}

kvx_status kvx_sequence_fork(kvx_sequence* sequence, kvx_sequence** fork) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_handle(fork, [&] { return call.object(sequence)->fork(); });
  });
}

kvx_status kvx_sequence_free(kvx_sequence* sequence) {
  return Call::run(__func__, [&](const Call& call) {
    if (const auto target = call.release(sequence)) target->free();
  });
}

kvx_status kvx_sequence_length(kvx_sequence* sequence, int64_t layer, int64_t* length) {
  return Call::run(__func__, [&](const Call& call) {
    const auto target = call.object(sequence);
    call.required("length", length) = layer == KVX_ALL ? target->length() : target->length(layer);
  });
}

kvx_status kvx_sequence_position(kvx_sequence* sequence, int64_t* position) {
  return Call::run(__func__, [&](const Call& call) {
    call.required("position", position) = call.object(sequence)->position();
  });
}

kvx_status kvx_sequence_append(kvx_sequence* sequence, int64_t layer, const DLTensor* k,
                               const DLTensor* v) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->append(layer, call.tensor("k", k), call.tensor("v", v));
  });
}

kvx_status kvx_sequence_attend(kvx_sequence* sequence, int64_t layer, const DLTensor* q,
                               const DLTensor* out, const kvx_attend_options* options) {
  return Call::run(__func__, [&](const Call& call) {
    const auto target = call.object(sequence);
    const AttendArguments arguments(call, q, out, options, core::layout_of(*target).sparse);
    target->attend(layer, arguments.queries(), arguments.options());
  });
}

kvx_status kvx_sequence_truncate(kvx_sequence* sequence, int64_t length) {
  return Call::run(__func__, [&](const Call& call) { call.object(sequence)->truncate(length); });
}

kvx_status kvx_sequence_accept(kvx_sequence* sequence, int64_t drafted, const int64_t* indices,
                               int64_t count) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->accept(drafted, call.list("indices", indices, count));
  });
}

kvx_status kvx_sequence_keep(kvx_sequence* sequence, const int64_t* indices, int64_t count) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->keep(call.list("indices", indices, count));
  });
}

kvx_status kvx_sequence_read(kvx_sequence* sequence, int64_t layer, int64_t start, int64_t stop,
                             DLDataType dtype, bool exact, kvx_tensor** k, kvx_tensor** v) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({k, v}, [&] {
      if (dtype.lanes != 1) {
        fail<TypeError>(call.function(), ": dtype has ", dtype.lanes, " lanes but must have 1.");
      }
      const KeysValues tokens = call.object(sequence)->read(layer, start, unless(stop, KVX_ALL),
                                                            {dtype.code, dtype.bits}, exact);
      return tensor_list(tokens.keys, tokens.values);
    });
  });
}

kvx_status kvx_sequence_write(kvx_sequence* sequence, int64_t layer, int64_t start,
                              const DLTensor* k, const DLTensor* v) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->write(layer, start, call.tensor("k", k), call.tensor("v", v));
  });
}

kvx_status kvx_sequence_read_codes(kvx_sequence* sequence, int64_t layer, int64_t start,
                                   int64_t stop, kvx_tensor* codes[4]) {
  return Call::run(__func__, [&](const Call& call) {
    call.required("codes", codes);
    call.return_tensors({codes, codes + 1, codes + 2, codes + 3}, [&] {
      const Codes tokens = call.object(sequence)->read_codes(layer, start, unless(stop, KVX_ALL));
      return tensor_list(tokens.keys, tokens.values, tokens.key_scales, tokens.value_scales);
    });
  });
}

kvx_status kvx_sequence_write_codes(kvx_sequence* sequence, int64_t layer, int64_t start,
                                    const DLTensor* const codes[4]) {
  return Call::run(__func__, [&](const Call& call) {
    call.required("codes", codes);
    const auto target = call.object(sequence);
    const Codes tokens{.keys = call.tensor("keys", codes[0]),
                       .values = call.tensor("values", codes[1]),
                       .key_scales = call.optional_tensor("key_scales", codes[2]),
                       .value_scales = call.optional_tensor("value_scales", codes[3])};
    target->write_codes(layer, start, tokens);
  });
}

kvx_status kvx_sequence_view(kvx_sequence* sequence, int64_t layer, kvx_tensor** k,
                             kvx_tensor** v) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({k, v}, [&] {
      const KeysValues tokens = call.object(sequence)->view(layer);
      return tensor_list(tokens.keys, tokens.values);
    });
  });
}

kvx_status kvx_sequence_block_table(kvx_sequence* sequence, int64_t layer, kvx_tensor** table) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({table},
                        [&] { return tensor_list(call.object(sequence)->block_table(layer)); });
  });
}

kvx_status kvx_sequence_read_importance(kvx_sequence* sequence, int64_t layer, int64_t start,
                                        int64_t stop, kvx_tensor** importance) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({importance}, [&] {
      return tensor_list(
          call.object(sequence)->read_importance(layer, start, unless(stop, KVX_ALL)));
    });
  });
}

kvx_status kvx_sequence_write_importance(kvx_sequence* sequence, int64_t layer, int64_t start,
                                         const DLTensor* importance) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->write_importance(layer, start, call.tensor("importance", importance));
  });
}

kvx_status kvx_sequence_add_importance(kvx_sequence* sequence, int64_t layer, int64_t start,
                                       const DLTensor* importance) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->add_importance(layer, start, call.tensor("importance", importance));
  });
}

kvx_status kvx_sequence_clear_importance(kvx_sequence* sequence, int64_t layer) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->clear_importance(unless(layer, KVX_ALL));
  });
}

kvx_status kvx_sequence_read_anchors(kvx_sequence* sequence, int64_t layer, int64_t start,
                                     int64_t stop, kvx_tensor** anchors) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({anchors}, [&] {
      return tensor_list(call.object(sequence)->read_anchors(layer, start, unless(stop, KVX_ALL)));
    });
  });
}

kvx_status kvx_sequence_write_anchors(kvx_sequence* sequence, int64_t layer, int64_t start,
                                      const DLTensor* anchors) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->write_anchors(layer, start, call.tensor("anchors", anchors));
  });
}

kvx_status kvx_sequence_rebuild_anchors(kvx_sequence* sequence, int64_t layer) {
  return Call::run(__func__, [&](const Call& call) {
    call.object(sequence)->rebuild_anchors(unless(layer, KVX_ALL));
  });
}

kvx_status kvx_sequence_chosen_blocks(kvx_sequence* sequence, int64_t layer, kvx_tensor** blocks) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({blocks},
                        [&] { return tensor_list(call.object(sequence)->chosen_blocks(layer)); });
  });
}

kvx_status kvx_sequence_tokens_read(kvx_sequence* sequence, int64_t layer, kvx_tensor** counts) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({counts},
                        [&] { return tensor_list(call.object(sequence)->tokens_read(layer)); });
  });
}
