#include "metal/transfer.h"

#include <algorithm>

#include "formats/table.h"

namespace kvx::metal {

void Places::add(const TransferJob& job) {
  const int64_t block_size = job.keys.block_size;
  const Cohorts cohorts = (job.keys.is_centred() ? job.keys : job.values).cohorts;
  places_.reserve(places_.size() + job.tokens());
  for (const Segment& segment : job.segments) {
    const int64_t begin = segment.end - segment.count;
    for (int64_t token = begin; token < segment.end; ++token) {
      const int64_t slot = segment.blocks[token / block_size] * block_size + token % block_size;
      places_.push_back({.slot = static_cast<int32_t>(slot),
                         .batch = static_cast<int32_t>(segment.batch),
                         .token = segment.first + token - begin,
                         .frame_at = static_cast<int32_t>(frames_.size()),
                         .is_in_whole_cohort = cohorts.has_whole(begin, segment.end, token)});
    }
    frames_.insert(frames_.end(), segment.frame.begin(), segment.frame.end());
  }
}

void Places::set_sources(std::span<const int32_t> rows) {
  const std::span<TokenPlace> latest = std::span(places_).last(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) latest[i].token = rows[i];
}

Binding Places::upload(Staging& staging) const {
  const int64_t place_bytes = places_.size() * sizeof(TokenPlace);
  auto [binding, memory] = staging.allocate(place_bytes + frames_.size());
  auto* uploaded = reinterpret_cast<TokenPlace*>(memory);
  for (TokenPlace place : places_) {
    place.frame_at += static_cast<int32_t>(place_bytes);
    *uploaded++ = place;
  }
  std::ranges::copy(std::as_bytes(std::span(frames_)), memory + place_bytes);
  return std::move(binding);
}

bool TransferOperands::use_callers_memory() const {
  return std::ranges::any_of(rows, &Operand::is_callers_memory) ||
         std::ranges::any_of(scales, &Operand::is_callers_memory);
}

TransferOperands stage_inputs(Staging& staging, const TransferJob& job, int64_t copy_limit) {
  return {{staging.input(job.k, copy_limit), staging.input(job.v, copy_limit)},
          {staging.input(job.k_scales, copy_limit), staging.input(job.v_scales, copy_limit)}};
}

TransferOperands stage_outputs(Staging& staging, const TransferJob& job) {
  return {{staging.output(job.k), staging.output(job.v)},
          {staging.output(job.k_scales), staging.output(job.v_scales)}};
}

TransferOperands copies_as_inputs(Staging& staging, const TransferJob& job,
                                  const LayerPlanes& copies) {
  const Operand absent = staging.input({});
  const auto as_input = [&](const StoredRows& target, const StoredRows& copy) -> Operand {
    if (!target.is_centred()) return absent;
    const DType type = info(copy.format).code_type;
    return {.binding = {retain(copy.code_buffer)},
            .argument = {.token_stride = copy.slot_stride,
                         .head_stride = copy.head_stride,
                         .dim_stride = type.bytes(),
                         .type = element_of(type)}};
  };
  return {{as_input(job.keys, copies.keys), as_input(job.values, copies.values)}, {absent, absent}};
}

std::vector<Launch> transfer_launches(Staging& staging, const TransferJob& job, Direction direction,
                                      const TransferOperands& operands, const Binding& places) {
  const bool stores = direction == Direction::kStore;
  std::vector<Launch> launches;
  for (const int side : {0, 1}) {
    const Operand& rows = operands.rows[side];
    const Operand& scales = operands.scales[side];
    if (!rows.is_given()) continue;
    const StoredRows& planes = side == 0 ? job.keys : job.values;
    const StoredOperand stored = staging.stored(planes);
    launches.push_back(
        {.pipeline = transfer_kernel(planes, direction, job.raw),
         .arguments = bytes_of(TransferArguments{stored.argument, rows.argument, scales.argument}),
         .buffers = {places, stored.codes.written(stores),
                     stored.scales.written(stores && planes.has_token_scales()), rows.binding,
                     scales.binding},
         .threadgroups = {job.tokens(), planes.heads, 1},
         .threads = kSimdWidth,
         .stores_tokens = stores});
  }
  return launches;
}

}  // namespace kvx::metal
