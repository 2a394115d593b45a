// Batch.
#include "bindings/attend_arguments.h"
#include "bindings/parts.h"
#include "kvx/cache.h"
#include "kvx/queue.h"

namespace kvx::python {
namespace {

void append_to_batch(Batch& self, Object layer, Object k, Object v, Object counts, Queue* queue) {
  Call call("append", device_of(self));
  if (queue) call.keep_waiting();
  const int64_t layer_index = call.integer("layer", layer);
  const Tensor keys = call.tensor("k", k);
  const Tensor values = call.tensor("v", v);
  const auto token_counts = call.optional_integers("counts", counts);
  call.run([&] {
    if (queue) return queue->append(self, layer_index, keys, values, token_counts);
    return self.append(layer_index, keys, values, token_counts);
  });
}

nb::tuple attend_in_batch(const AttendValues& options, Batch& self, Object layer, Object q,
                          Object counts, Queue* queue) {
  Call call("attend", device_of(self));
  if (queue) call.keep_waiting();
  const int64_t layer_index = call.integer("layer", layer);
  const Tensor queries = call.tensor("q", q);
  const AttendArguments arguments(call, options, core::layout_of(self).sparse);
  const auto token_counts = call.optional_integers("counts", counts);
  return to_python(call.run([&] {
    if (queue) return queue->attend(self, layer_index, queries, arguments.options(), token_counts);
    return self.attend(layer_index, queries, arguments.options(), token_counts);
  }));
}

void note_batch_queries(const Batch& batch, int64_t layer, Object q) {
  Call call("attend", device_of(batch));
  const Tensor queries = call.tensor("q", q);
  call.run([&] { core::note_queries(batch, layer, queries); });
}

Array attend_to_latents(const Batch& batch, int64_t layer, Object q, Object mask, double scale) {
  Call call("attend", device_of(batch));
  const Tensor queries = call.tensor("q", q);
  const Tensor terms = call.tensor("mask", mask);
  return Array{
      call.run([&] { return core::attend_to_latents(batch, layer, queries, terms, scale); })};
}

void reorder_batch(Batch& self, Object indices) {
  const Call call("reorder", device_of(self));
  const std::vector<int64_t> order = call.integers("indices", indices);
  call.run([&] { self.reorder(order); });
}

void accept_in_batch(Batch& self, Object drafted, Object indices) {
  const Call call("accept", device_of(self));
  const std::vector<int64_t> draft_counts = call.integers("drafted", drafted);
  const auto accepted = call.integer_lists("indices", indices);
  call.run([&] { self.accept(draft_counts, accepted); });
}

void keep_in_batch(Batch& self, Object indices) {
  const Call call("keep", device_of(self));
  const auto kept = call.integer_lists("indices", indices);
  call.run([&] { self.keep(kept); });
}

}  // namespace

void bind_batch(nb::module_& module) {
  nb::class_<Batch> type(module, "Batch");
  destroy_without_gil(type);
  define(type, "append", append_to_batch);
  define_attending(type, "attend", attend_in_batch, "layer"_a.none(), "q"_a.none(),
                   "counts"_a.none(), "queue"_a.none(), nb::kw_only());
  define(type, "reorder", reorder_batch);
  define(type, "accept", accept_in_batch);
  define(type, "keep", keep_in_batch);
  module.def("attend_to_latents", attend_to_latents);
  module.def("note_queries", note_batch_queries);
  module.def("device_of", [](const Batch& batch) { return device_text(device_of(batch)); });
}

}  // namespace kvx::python
