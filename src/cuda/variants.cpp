#include "cuda/variants.h"

#include <algorithm>
#include <optional>

#include "base/message.h"
#include "cuda/kernels/tuned_shapes.h"
#include "formats/table.h"

namespace kvx::cuda {
namespace {

// With more rows than this, a prefill kernel is faster than reading the tokens again for each unit.
constexpr int64_t kMostDecodedRows = 32;

// ---- The general kernels ----

// The remainder that the stride between tokens in shared memory should have.
int bank_phase(const FormatInfo& format, bool of_values) {
  if (of_values || format.code_type.bytes() == 4) return 16;
  return format.code_type.bytes() == 2 ? 64 : 32;
}

PieceArgument piece_of(const StoredArgument& stored, bool of_values) {
  // The pipeline stages centred rows as floats.
  const FormatInfo& format =
      info(stored.cohorts.tokens ? Format::kFloat32 : static_cast<Format>(stored.format));
  const bool one_group = is_one_group(format.row_shape, stored.dim);
  const int start = one_group ? format.header_bytes : 0;
  const auto bytes_of = [&](int count) {
    return count / kGroupValues * (format.group_bytes - start);
  };
  // The formats with groups are read from shared memory in small loads, so they may lie askew.
  const bool may_skew = format.row_shape != RowShape::kAnySize && !one_group;
  const int most_skew = may_skew ? 15 : 0;
  // The pipeline copies at most 256 bytes of a row at a time.
  const int values = bytes_of(128) + most_skew <= 256 ? 128 : 64;
  const int bytes = bytes_of(std::min(values, padded(stored.dim)));
  const int64_t slots = address_of(stored.codes) | stored.block_stride | stored.slot_stride;
  const int64_t all =
      slots | stored.head_stride | stored.row_bytes | start | (stored.dim > values ? bytes : 0);
  const bool skewed = may_skew && slots % 16 == 0 && all % 16 != 0;
  const int room = bytes + most_skew;
  // Strides at which the lanes of one load meet no bank twice.
  const int period = of_values ? 64 : 128;
  const int phase = bank_phase(format, of_values);
  int unit = all % 4 == 0 ? 4 : 1;
  if (skewed || all % 16 == 0) unit = 16;
  return {.values = values,
          .start = start,
          .bytes = bytes_of(values),
          .stride = static_cast<int32_t>(round_up(std::max(room - phase, 0), period) + phase),
          .unit = unit,
          .skewed = skewed};
}

int widest_piece(const StoredRows& keys, const StoredRows& values) {
  return std::max(piece_of(stored_argument(keys), false).stride,
                  piece_of(stored_argument(values), true).stride);
}

Variant general(Variant::Family family, CUfunction kernel, const AttentionShape& shape,
                JobPair jobs) {
  const AttendJob& job = jobs.stored;
  int stride = widest_piece(job.keys, job.values);
  if (jobs.copies) stride = std::max(stride, widest_piece(jobs.copies->keys, jobs.copies->values));
  const int stage_bytes = shape.tokens() * (4 + stride);
  // The last token's values are read in slabs of 64, also past its piece.
  const int64_t stages = kStages * stage_bytes + 256;
  const int64_t merged =
      shape.splits_rows ? 0 : kWarps * shape.rows() * (shape.values() + kPartialTail);
  const int64_t queries = shape.rows() * query_stride(job.keys.dim);
  const int64_t finishing = finishing_floats(job.keys.dim, job.values.dim);
  return {.family = family,
          .kernel = kernel,
          .rows = shape.rows(),
          .slices = shape.slabs ? static_cast<int>(ceil_div(job.values.dim, shape.values())) : 1,
          .stage_bytes = stage_bytes,
          .shared_bytes = std::max(4 * queries + std::max(stages, 4 * merged), 4 * finishing)};
}

Variant general_variant(const Gpu& gpu, JobPair jobs, int64_t rows) {
  const Kernels& kernels = gpu.kernels;
  if (rows > kMostDecodedRows) {
    const Variant prefill = general(Variant::kGeneralPrefill, kernels.prefill, kPrefill, jobs);
    if (prefill.shared_bytes <= gpu.shared_bytes) return prefill;
  }
  if (rows > kDecode.rows()) {
    const Variant tall = general(Variant::kGeneralDecode, kernels.decode_tall, kDecodeTall, jobs);
    if (tall.shared_bytes <= gpu.shared_bytes) return tall;
  }
  if (jobs.stored.values.dim > kDecode.values()) {
    return general(Variant::kGeneralDecode, kernels.decode_wide, kDecodeWide, jobs);
  }
  return general(Variant::kGeneralDecode, kernels.decode, kDecode, jobs);
}

// ---- The tuned kernels ----

struct TunedKernels {
  CUfunction decode, prefill_float16, prefill_bfloat16, prefill_converted;
};

// A caller's pools may lie anywhere, and the tuned kernels load up to 16 bytes at once.
bool is_aligned(const StoredRows& rows) {
  if (rows.is_centred()) return true;
  const int64_t row_bytes = info(rows.format).row_bytes(rows.dim);
  const int64_t all =
      address_of(rows.codes) | rows.block_stride | rows.slot_stride | rows.head_stride;
  return all % std::min<int64_t>(row_bytes & -row_bytes, 16) == 0;
}

bool stores_both_as(const AttendJob& job, Format format) {
  return job.keys.format == format && job.values.format == format;
}

std::optional<TunedKernels> tuned_kernels(const Gpu& gpu, JobPair jobs) {
  const AttendJob& job = jobs.stored;
  if (job.keys.dim != job.values.dim || !is_aligned(job.keys) || !is_aligned(job.values)) return {};
  if (jobs.copies && !stores_both_as(*jobs.copies, Format::kFloat16)) return {};
#define KVX_CASE(dim)                                                                \
  case dim:                                                                          \
    return TunedKernels{gpu.kernels.decode_##dim, gpu.kernels.prefill_float16_##dim, \
                        gpu.kernels.prefill_bfloat16_##dim, gpu.kernels.prefill_converted_##dim};
  switch (job.keys.dim) {
    KVX_CASE(64)
    KVX_CASE(128)
    KVX_CASE(256)
  }
#undef KVX_CASE
  return {};
}

std::optional<DecodeShape> decode_shape(const AttendJob& job) {
  const int dim = job.keys.dim;
  if (stores_both_as(job, Format::kFloat16) || stores_both_as(job, Format::kBFloat16)) {
    return DecodeShape{dim, 16};
  }
  if (stores_both_as(job, Format::kInt8) || stores_both_as(job, Format::kFp8)) {
    return DecodeShape{dim, 8};
  }
  if (stores_both_as(job, Format::kKv4) && job.keys.cohorts.tokens == kMostCohortTokens) {
    return DecodeShape{dim, 4};
  }
  return {};
}

// Returns null if float16 cannot stand for the keys or the values.
CUfunction prefill_kernel(const TunedKernels& kernels, const AttendJob& job) {
  if (stores_both_as(job, Format::kFloat16)) return kernels.prefill_float16;
  if (stores_both_as(job, Format::kBFloat16)) return kernels.prefill_bfloat16;
  for (const Format format : {job.keys.format, job.values.format}) {
    const DType codes = info(format).code_type;
    if (codes == kFloat32 || codes == kBFloat16) return nullptr;
  }
  return kernels.prefill_converted;
}

// How many lists of terms a warp with so many rows may need: see terms.cuh.
int term_rows(const AttendJob& job, int rows, bool takes_any_mask) {
  if (takes_any_mask) return rows;
  const AttentionRule& rule = job.rule;
  if (has_shortcuts(rule) && !depends_on_age(rule) && rule.mask_tokens == 0) return 0;
  const bool has_own_heads = std::ranges::any_of(job.segments, &Segment::query_heads);
  const bool varies = job.mask.data && job.mask.head_stride != 0;
  if (has_own_heads || !heads_share_terms(rule, varies)) return rows;
  return static_cast<int>(ceil_div(rows - 1, job.heads_per_kv_head()) + 1);
}

Variant fast_prefill(CUfunction kernel, const AttendJob& job, bool takes_any_mask) {
  const PrefillShape shape{job.keys.dim};
  const int lists = term_rows(job, shape.warp_rows(), takes_any_mask);
  return {.family = Variant::kFastPrefill,
          .kernel = kernel,
          .rows = shape.rows(),
          .term_rows = lists,
          .shared_bytes = shape.bytes(lists)};
}

}  // namespace

std::string why_no_attention(const Gpu& gpu, const StoredRows& keys, const StoredRows& values) {
  const AttendJob job{.keys = keys, .values = values};
  const int64_t needed = general(Variant::kGeneralDecode, nullptr, kDecodeWide, {job}).shared_bytes;
  if (needed <= gpu.shared_bytes) return {};
  return text("keys of size ", keys.dim, " need ", bytes_text(needed),
              " of shared memory, and the ", gpu.name, " has ", bytes_text(gpu.shared_bytes),
              ". Use a smaller head, or the CPU.");
}

Variant choose_variant(const Gpu& gpu, JobPair jobs, int64_t rows, bool takes_any_mask) {
  const AttendJob& job = jobs.stored;
  const std::optional<TunedKernels> tuned = tuned_kernels(gpu, jobs);
  if (!tuned) return general_variant(gpu, jobs, rows);
  const std::optional<DecodeShape> shape = decode_shape(job);
  // The general kernels are slow with kv4 at any number of rows.
  const bool is_centred = job.keys.is_centred() || job.values.is_centred();
  if (job.precision == Precision::kFast && (rows > kMostDecodedRows || (is_centred && !shape))) {
    const Variant prefill = fast_prefill(prefill_kernel(*tuned, job), job, takes_any_mask);
    if (prefill.kernel && prefill.shared_bytes <= gpu.shared_bytes) return prefill;
  }
  if (!shape || (rows > kMostDecodedRows && !is_centred)) return general_variant(gpu, jobs, rows);
  const Variant decode{
      .family = Variant::kTunedDecode, .kernel = tuned->decode, .rows = DecodeShape::kRows};
  return with_warps(gpu, jobs, decode, kWarps);
}

Variant weighing_variant(const Gpu& gpu, const AttendJob& job) {
  return general(Variant::kWeighing, gpu.kernels.weigh_tokens, kWeigh, {job});
}

Variant with_warps(const Gpu& gpu, JobPair jobs, Variant variant, int most) {
  const DecodeShape shape = *decode_shape(jobs.stored);
  const DecodeShape of_copies = jobs.copies ? *decode_shape(*jobs.copies) : shape;
  const int warp_bytes = std::max(shape.warp_bytes(), of_copies.warp_bytes());
  const int common_bytes = std::max(shape.common_bytes(), of_copies.common_bytes());
  variant.warps =
      std::min({most, shape.most_warps(), (gpu.shared_bytes - common_bytes) / warp_bytes});
  variant.shared_bytes = variant.warps * warp_bytes + common_bytes;
  return variant;
}

WaveArguments wave_arguments(Work& work, JobPair jobs) {
  const AttendJob& job = jobs.stored;
  const AttendArguments tensors{.heads_per_kv_head = job.heads_per_kv_head(),
                                .q = work.input(job.q),
                                .out = work.output(job.out),
                                .lse = work.output(job.lse),
                                .mask = work.input(job.mask),
                                .sink_logits = work.input(job.sink_logits),
                                .prior_out = work.input(job.prior_out),
                                .prior_lse = work.input(job.prior_lse)};
  const auto source = [&](const AttendJob& own) {
    AttendArguments arguments = tensors;
    arguments.keys = stored_argument(own.keys);
    arguments.values = stored_argument(own.values);
    arguments.key_piece = piece_of(arguments.keys, false);
    arguments.value_piece = piece_of(arguments.values, true);
    arguments.rule = own.rule;
    return arguments;
  };
  return {.sources = {source(job), jobs.copies ? source(*jobs.copies) : AttendArguments{}}};
}

}  // namespace kvx::cuda
