// Sequence, and the Queue that its steps may go through.
#include "bindings/attend_arguments.h"
#include "bindings/parts.h"
#include "cache/queue/cancel.h"
#include "kvx/cache.h"
#include "kvx/queue.h"

namespace kvx::python {
namespace {

// The arguments that name some of a layer's tokens, or some of its blocks.
struct LayerRange {
  LayerRange(const Call& call, Object given_layer, Object given_start, Object given_stop)
      : layer(call.integer("layer", given_layer)),
        start(call.integer("start", given_start)),
        stop(call.optional_integer("stop", given_stop)) {}

  int64_t layer;
  int64_t start;
  std::optional<int64_t> stop;
};

nb::tuple array_pair(KeysValues tokens) {
  return nb::make_tuple(Array{std::move(tokens.keys)}, Array{std::move(tokens.values)});
}

void append_to_sequence(Sequence& self, Object layer, Object k, Object v, Queue* queue) {
  Call call("append", device_of(self));
  if (queue) call.keep_waiting();
  const int64_t layer_index = call.integer("layer", layer);
  const Tensor keys = call.tensor("k", k);
  const Tensor values = call.tensor("v", v);
  call.run([&] {
    if (queue) return queue->append(self, layer_index, keys, values);
    return self.append(layer_index, keys, values);
  });
}

nb::tuple attend_in_sequence(const AttendValues& options, Sequence& self, Object layer, Object q,
                             Queue* queue) {
  Call call("attend", device_of(self));
  if (queue) call.keep_waiting();
  const int64_t layer_index = call.integer("layer", layer);
  const Tensor queries = call.tensor("q", q);
  const AttendArguments arguments(call, options, core::layout_of(self).sparse);
  return to_python(call.run([&] {
    if (queue) return queue->attend(self, layer_index, queries, arguments.options());
    return self.attend(layer_index, queries, arguments.options());
  }));
}

nb::tuple read_tokens(Sequence& self, Object layer, Object start, Object stop, uint8_t dlpack_code,
                      uint8_t bits, Object exact) {
  const Call call("read", device_of(self));
  const LayerRange range(call, layer, start, stop);
  const bool shows_exact = call.flag("exact", exact);
  const DType dtype{dlpack_code, bits};
  return array_pair(call.run(
      [&] { return self.read(range.layer, range.start, range.stop, dtype, shows_exact); }));
}

Array read_values(Sequence& self, int64_t layer, int64_t start) {
  const Call call("read", device_of(self));
  return Array{call.run([&] { return core::read_values(self, layer, start, kFloat32); })};
}

nb::tuple read_codes(Sequence& self, Object layer, Object start, Object stop) {
  const Call call("read_codes", device_of(self));
  const LayerRange range(call, layer, start, stop);
  const Codes codes =
      call.run([&] { return self.read_codes(range.layer, range.start, range.stop); });
  return nb::make_tuple(Array{codes.keys}, Array{codes.values}, to_python(codes.key_scales),
                        to_python(codes.value_scales));
}

void write_tokens(Sequence& self, Object layer, Object start, Object k, Object v) {
  Call call("write", device_of(self));
  const int64_t layer_index = call.integer("layer", layer);
  const int64_t first = call.integer("start", start);
  const Tensor keys = call.tensor("k", k);
  const Tensor values = call.tensor("v", v);
  call.run([&] { self.write(layer_index, first, keys, values); });
}

void write_codes(Sequence& self, Object layer, Object start, Object keys, Object values,
                 Object key_scales, Object value_scales) {
  Call call("write_codes", device_of(self));
  const int64_t layer_index = call.integer("layer", layer);
  const int64_t first = call.integer("start", start);
  const Codes codes{.keys = call.tensor("keys", keys),
                    .values = call.tensor("values", values),
                    .key_scales = call.optional_tensor("key_scales", key_scales),
                    .value_scales = call.optional_tensor("value_scales", value_scales)};
  call.run([&] { self.write_codes(layer_index, first, codes); });
}

nb::tuple view_tokens(Sequence& self, Object layer) {
  const Call call("view", device_of(self));
  const int64_t layer_index = call.integer("layer", layer);
  return array_pair(call.run([&] { return self.view(layer_index); }));
}

Array block_table(Sequence& self, Object layer) {
  const Call call("block_table", device_of(self));
  const int64_t layer_index = call.integer("layer", layer);
  return Array{call.run([&] { return self.block_table(layer_index); })};
}

void accept_in_sequence(Sequence& self, Object drafted, Object indices) {
  const Call call("accept", device_of(self));
  const int64_t draft_count = call.integer("drafted", drafted);
  const std::vector<int64_t> accepted = call.integers("indices", indices);
  call.run([&] { self.accept(draft_count, accepted); });
}

void keep_in_sequence(Sequence& self, Object indices) {
  const Call call("keep", device_of(self));
  const std::vector<int64_t> kept = call.integers("indices", indices);
  call.run([&] { self.keep(kept); });
}

// Binds the methods that read, write and reset the importance and the anchors of a sparse cache.
void bind_summaries(nb::class_<Sequence>& type) {
  const auto define_reader = [&](const char* name, auto read) {
    define(type, name, [=](Sequence& self, Object layer, Object start, Object stop) {
      const Call call(name, device_of(self));
      const LayerRange range(call, layer, start, stop);
      return Array{call.run([&] { return (self.*read)(range.layer, range.start, range.stop); })};
    });
  };
  define_reader("read_importance", &Sequence::read_importance);
  define_reader("read_anchors", &Sequence::read_anchors);

  const auto define_writer = [&](const char* name, const char* argument, auto write) {
    define(type, name, [=](Sequence& self, Object layer, Object start, Object values) {
      Call call(name, device_of(self));
      const int64_t layer_index = call.integer("layer", layer);
      const int64_t first = call.integer("start", start);
      const Tensor tensor = call.tensor(argument, values);
      call.run([&] { (self.*write)(layer_index, first, tensor); });
    });
  };
  define_writer("write_importance", "importance", &Sequence::write_importance);
  define_writer("add_importance", "importance", &Sequence::add_importance);
  define_writer("write_anchors", "anchors", &Sequence::write_anchors);

  const auto define_reset = [&](const char* name, auto reset) {
    define(type, name, [=](Sequence& self, Object layer) {
      const Call call(name, device_of(self));
      const std::optional<int64_t> layer_index = call.optional_integer("layer", layer);
      call.run([&] { (self.*reset)(layer_index); });
    });
  };
  define_reset("clear_importance", &Sequence::clear_importance);
  define_reset("rebuild_anchors", &Sequence::rebuild_anchors);

  const auto define_report = [&](const char* name, auto report) {
    define(type, name, [=](Sequence& self, Object layer) {
      const Call call(name, device_of(self));
      const int64_t layer_index = call.integer("layer", layer);
      return to_python(call.run([&] { return (self.*report)(layer_index); }));
    });
  };
  define_report("chosen_blocks", &Sequence::chosen_blocks);
  define_report("tokens_read", &Sequence::tokens_read);
}

// Once Python exits, as after Ctrl-C, nobody can read what the queued calls would compute.
void cancel_if_exiting(Queue& queue) {
  if (!Py_IsInitialized()) core::QueueAccess::cancel(queue);
}

void bind_queue(nb::module_& module) {
  nb::class_<Queue> type(module, "Queue");
  destroy_without_gil<Queue, cancel_if_exiting>(type);
  type.def(nb::init<>());
  type.def("__init__", [](Queue* self, uintptr_t stream, int device) {
    new (self) Queue(reinterpret_cast<void*>(stream), device);
  });
  define_waiting(type, "sync", &Queue::sync);
  define_waiting(type, "sync_stream", &Queue::sync_stream);
  define_waiting(type, "cancel", core::QueueAccess::cancel);
}

}  // namespace

void bind_sequence(nb::module_& module) {
  bind_queue(module);
  nb::class_<Sequence> type(module, "Sequence");
  destroy_without_gil(type);
  define(type, "append", append_to_sequence);
  define_attending(type, "attend", attend_in_sequence, "layer"_a.none(), "q"_a.none(),
                   "queue"_a.none());

  define(type, "read", read_tokens);
  type.def("read_values", read_values);
  define(type, "read_codes", read_codes);
  define(type, "write", write_tokens);
  define(type, "write_codes", write_codes);
  define(type, "view", view_tokens);
  define(type, "block_table", block_table);
  bind_summaries(type);

  define_with_integer(type, "truncate", "the new length", std::mem_fn(&Sequence::truncate));
  define(type, "accept", accept_in_sequence);
  define(type, "keep", keep_in_sequence);
  define_waiting(type, "fork", &Sequence::fork);
  define_waiting(type, "fork_in_mid_step", core::fork_in_mid_step);
  type.def("set_checkpoint", [](Sequence& self, bool on) {
    Call("checkpoint").run([&] { core::set_checkpoint(self, on); });
  });
  type.def("place_next_tokens", [](Sequence& self, const std::vector<int64_t>& positions) {
    Call("shift").run([&] { core::place_next_tokens(self, positions); });
  });
  define_waiting(type, "free", &Sequence::free);

  define_with_integer(type, "length", "layer",
                      [](Sequence& self, int64_t layer) { return self.length(layer); });
  define_waiting(type, "__len__", [](Sequence& self) { return self.length(); });
  define_waiting(type, "position", &Sequence::position);
}

}  // namespace kvx::python
