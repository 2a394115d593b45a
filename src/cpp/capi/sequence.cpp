#include "cache/private_api.h"
#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

kvx_status kvx_sequence_create(kvx_cache* cache, kvx_sequence** sequence) {
  return Call::run(__func__, [&](const Call& call) {
    call.create(sequence, [&] { return call.object(cache)->sequence(); });
  });
}

kvx_status kvx_sequence_fork(kvx_sequence* sequence, kvx_sequence** fork) {
  return Call::run(__func__, [&](const Call& call) {
    call.create(fork, [&] { return call.object(sequence)->fork(); });
  });
}

kvx_status kvx_sequence_free(kvx_sequence* sequence) {
  return Call::run(__func__, [&](const Call& call) {
    if (const auto own = call.take(sequence)) own->free();
  });
}

kvx_status kvx_sequence_length(kvx_sequence* sequence, int64_t layer, int64_t* length) {
  return Call::run(__func__, [&](const Call& call) {
    const auto own = call.object(sequence);
    call.required("length", length) = layer == KVX_ALL ? own->length() : own->length(layer);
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
    const auto own = call.object(sequence);
    const AttendArguments given(call, q, out, options, core::layout_of(*own).sparse);
    own->attend(layer, given.queries, given.options);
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
    call.give({k, v}, [&] {
      if (dtype.lanes != 1)
        fail<TypeError>(call.function(), ": dtype has ", dtype.lanes, " lanes but must have 1.");
      const KeysValues own = call.object(sequence)->read(layer, start, unless_all(stop),
                                                         {dtype.code, dtype.bits}, exact);
      return tensors(own.keys, own.values);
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
    call.give({codes, codes + 1, codes + 2, codes + 3}, [&] {
      const Codes own = call.object(sequence)->read_codes(layer, start, unless_all(stop));
      return tensors(own.keys, own.values, own.key_scales, own.value_scales);
    });
  });
}

kvx_status kvx_sequence_write_codes(kvx_sequence* sequence, int64_t layer, int64_t start,
                                    const DLTensor* const codes[4]) {
  return Call::run(__func__, [&](const Call& call) {
    call.required("codes", codes);
    call.object(sequence)->write_codes(
        layer, start,
        {call.tensor("keys", codes[0]), call.tensor("values", codes[1]),
         call.optional_tensor("key_scales", codes[2]),
         call.optional_tensor("value_scales", codes[3])});
  });
}

kvx_status kvx_sequence_view(kvx_sequence* sequence, int64_t layer, kvx_tensor** k,
                             kvx_tensor** v) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({k, v}, [&] {
      const KeysValues own = call.object(sequence)->view(layer);
      return tensors(own.keys, own.values);
    });
  });
}

kvx_status kvx_sequence_block_table(kvx_sequence* sequence, int64_t layer, kvx_tensor** table) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({table}, [&] { return tensors(call.object(sequence)->block_table(layer)); });
  });
}

kvx_status kvx_sequence_read_importance(kvx_sequence* sequence, int64_t layer, int64_t start,
                                        int64_t stop, kvx_tensor** importance) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({importance}, [&] {
      return tensors(call.object(sequence)->read_importance(layer, start, unless_all(stop)));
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
    call.object(sequence)->clear_importance(unless_all(layer));
  });
}

kvx_status kvx_sequence_read_anchors(kvx_sequence* sequence, int64_t layer, int64_t start,
                                     int64_t stop, kvx_tensor** anchors) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({anchors}, [&] {
      return tensors(call.object(sequence)->read_anchors(layer, start, unless_all(stop)));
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
    call.object(sequence)->rebuild_anchors(unless_all(layer));
  });
}

kvx_status kvx_sequence_chosen_blocks(kvx_sequence* sequence, int64_t layer, kvx_tensor** blocks) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({blocks}, [&] { return tensors(call.object(sequence)->chosen_blocks(layer)); });
  });
}
