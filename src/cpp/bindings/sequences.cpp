// Sequence, Batch and Queue.
#include "base/message.h"
#include "bindings/attend_arguments.h"
#include "bindings/parts.h"
#include "kvx/cache.h"
#include "kvx/queue.h"

namespace kvx::python {
namespace {

nb::tuple to_python(KeysValues pair) {
  return nb::make_tuple(Array{std::move(pair.keys)}, Array{std::move(pair.values)});
}

// Runs step() for a sequence, and step(counts) for a batch.
template <class Target, class Step>
auto run_step(const Call& call, Object counts, const Step& step) {
  if constexpr (std::is_same_v<Target, Batch>) {
    if (counts.is_none()) return call.run([&] { return step(Counts{}); });
    const std::vector<int64_t> values = call.integers("counts", counts);
    return call.run([&] { return step(Counts{values}); });
  } else {
    return call.run(step);
  }
}

template <class Target>
void bind_steps(nb::class_<Target>& type) {
  define<5>(type, "append",
            [](Target& self, Object layer, Object k, Object v, Object counts, Queue* queue) {
              Call call("append", device_of(self));
              const int64_t index = call.integer("layer", layer);
              const Tensor keys = call.tensor("k", k), values = call.tensor("v", v);
              run_step<Target>(call, counts, [&](auto... packed) {
                queue ? queue->append(self, index, keys, values, packed...)
                      : self.append(index, keys, values, packed...);
              });
            });
  define<5>(
      type, "attend",
      [](Target& self, Object layer, Object q, nb::tuple options, Object counts, Queue* queue) {
        Call call("attend", device_of(self));
        const int64_t index = call.integer("layer", layer);
        const Tensor queries = call.tensor("q", q);
        const AttendArguments arguments(call, options);
        return python::to_python(run_step<Target>(call, counts, [&](auto... packed) {
          return queue ? queue->attend(self, index, queries, arguments.options, packed...)
                       : self.attend(index, queries, arguments.options, packed...);
        }));
      });
}

void bind_token_ranges(nb::class_<Sequence>& type) {
  define<6>(type, "read",
            [](Sequence& self, Object layer, Object start, Object stop, uint8_t code, uint8_t bits,
               Object exact) {
              const Call call("read", device_of(self));
              const int64_t index = call.integer("layer", layer),
                            first = call.integer("start", start);
              const auto end = call.optional_integer("stop", stop);
              const bool copies = call.flag("exact", exact);
              return to_python(
                  call.run([&] { return self.read(index, first, end, {code, bits}, copies); }));
            });
  define<3>(type, "read_codes", [](Sequence& self, Object layer, Object start, Object stop) {
    const Call call("read_codes", device_of(self));
    const int64_t index = call.integer("layer", layer), first = call.integer("start", start);
    const auto end = call.optional_integer("stop", stop);
    const Codes codes = call.run([&] { return self.read_codes(index, first, end); });
    return nb::make_tuple(Array{codes.keys}, Array{codes.values},
                          python::to_python(codes.key_scales),
                          python::to_python(codes.value_scales));
  });
  define<4>(type, "write", [](Sequence& self, Object layer, Object start, Object k, Object v) {
    Call call("write", device_of(self));
    const int64_t index = call.integer("layer", layer), first = call.integer("start", start);
    const Tensor keys = call.tensor("k", k), values = call.tensor("v", v);
    call.run([&] { self.write(index, first, keys, values); });
  });
  define<6>(type, "write_codes",
            [](Sequence& self, Object layer, Object start, Object keys, Object values,
               Object key_scales, Object value_scales) {
              Call call("write_codes", device_of(self));
              const int64_t index = call.integer("layer", layer),
                            first = call.integer("start", start);
              const Codes codes{call.tensor("keys", keys), call.tensor("values", values),
                                call.optional_tensor("key_scales", key_scales),
                                call.optional_tensor("value_scales", value_scales)};
              call.run([&] { self.write_codes(index, first, codes); });
            });
  define<1>(type, "view", [](Sequence& self, Object layer) {
    const Call call("view", device_of(self));
    const int64_t index = call.integer("layer", layer);
    return to_python(call.run([&] { return self.view(index); }));
  });
}

void bind_summaries(nb::class_<Sequence>& type) {
  for (const auto& [name, read] : {std::pair("read_importance", &Sequence::read_importance),
                                   std::pair("read_anchors", &Sequence::read_anchors)}) {
    define<3>(type, name,
              [name = name, read = read](Sequence& self, Object layer, Object start, Object stop) {
                const Call call(name, device_of(self));
                const int64_t index = call.integer("layer", layer),
                              first = call.integer("start", start);
                const auto end = call.optional_integer("stop", stop);
                return Array{call.run([&] { return (self.*read)(index, first, end); })};
              });
  }
  for (const auto& [name, write] : {std::pair("write_importance", &Sequence::write_importance),
                                    std::pair("add_importance", &Sequence::add_importance),
                                    std::pair("write_anchors", &Sequence::write_anchors)}) {
    define<3>(type, name,
              [name = name, write = write](Sequence& self, Object layer, Object start, Object x) {
                Call call(name, device_of(self));
                const int64_t index = call.integer("layer", layer),
                              first = call.integer("start", start);
                const Tensor tensor = call.tensor(std::strchr(name, '_') + 1, x);
                call.run([&] { (self.*write)(index, first, tensor); });
              });
  }
  for (const auto& [name, reset] : {std::pair("clear_importance", &Sequence::clear_importance),
                                    std::pair("rebuild_anchors", &Sequence::rebuild_anchors)}) {
    define<1>(type, name, [name = name, reset = reset](Sequence& self, Object layer) {
      const Call call(name, device_of(self));
      const auto index = call.optional_integer("layer", layer);
      call.run([&] { (self.*reset)(index); });
    });
  }
  define_with_integer(type, "chosen_blocks", "layer", [](Sequence& self, int64_t layer) {
    const std::optional<Tensor> blocks = self.chosen_blocks(layer);
    return blocks ? std::optional(Array{*blocks}) : std::nullopt;
  });
}

void bind_sequence(nb::module_& module) {
  nb::class_<Sequence> type(module, "Sequence");
  bind_steps(type);
  bind_token_ranges(type);
  bind_summaries(type);
  define_with_integer(type, "block_table", "layer",
                      [](Sequence& self, int64_t layer) { return Array{self.block_table(layer)}; });
  define_with_integer(type, "truncate", "the new length",
                      [](Sequence& self, int64_t length) { self.truncate(length); });
  define_with_integer(type, "length", "layer",
                      [](Sequence& self, int64_t layer) { return self.length(layer); });
  define<2>(type, "accept", [](Sequence& self, Object drafted, Object indices) {
    const Call call("accept", device_of(self));
    const int64_t count = call.integer("drafted", drafted);
    const std::vector<int64_t> chosen = call.integers("indices", indices);
    call.run([&] { self.accept(count, chosen); });
  });
  define<1>(type, "keep", [](Sequence& self, Object indices) {
    const Call call("keep", device_of(self));
    const std::vector<int64_t> chosen = call.integers("indices", indices);
    call.run([&] { self.keep(chosen); });
  });
  type.def("__len__", [](Sequence& self) { return self.length(); }, Unlocked());
  type.def("position", &Sequence::position, Unlocked());
  type.def("fork", &Sequence::fork, Unlocked());
  type.def("fork_in_mid_step", core::fork_in_mid_step, Unlocked());
  type.def("set_checkpoint", core::set_checkpoint, Unlocked());
  type.def("free", &Sequence::free, Unlocked());
}

void bind_batch(nb::module_& module) {
  nb::class_<Batch> type(module, "Batch");
  bind_steps(type);
  define<1>(type, "reorder", [](Batch& self, Object indices) {
    const Call call("reorder", device_of(self));
    const std::vector<int64_t> order = call.integers("indices", indices);
    call.run([&] { self.reorder(order); });
  });
  define<2>(type, "accept", [](Batch& self, Object drafted, Object indices) {
    const Call call("accept", device_of(self));
    const std::vector<int64_t> counts = call.integers("drafted", drafted);
    const auto chosen = call.integer_lists("indices", indices);
    call.run([&] { self.accept(counts, chosen); });
  });
  define<1>(type, "keep", [](Batch& self, Object indices) {
    const Call call("keep", device_of(self));
    const auto chosen = call.integer_lists("indices", indices);
    call.run([&] { self.keep(chosen); });
  });
}

}  // namespace

void bind_sequences(nb::module_& module) {
  nb::class_<Queue>(module, "Queue")
      .def(nb::init<>())
      .def("__init__",
           [](Queue* self, uintptr_t stream, int device) {
             new (self) Queue(reinterpret_cast<void*>(stream), device);
           })
      .def("sync", &Queue::sync, Unlocked())
      .def("sync_stream", &Queue::sync_stream, Unlocked());
  module.def("device_of", [](const Batch& batch) { return device_text(device_of(batch)); });
  bind_sequence(module);
  bind_batch(module);
}

}  // namespace kvx::python
