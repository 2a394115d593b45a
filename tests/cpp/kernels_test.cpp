// Every instruction set that this build can run, against the float64 model.
#include <cstdlib>

#include "check.h"
#include "cpu/kernels.h"
#include "formats/table.h"
#include "model.h"

using kvx::Format;
using kvx::Precision;
using test::Floats;

namespace {

template <class Body>
void for_each_isa(const Body& body) {
  for (const kvx::cpu::Kernels* build : kvx::cpu::runnable_kernels()) {
    setenv("KVX_ISA", std::string(build->name).c_str(), 1);
    body(build->name);
  }
  unsetenv("KVX_ISA");
}

kvx::Cache make_cache(int heads, kvx::Encoding keys, kvx::Encoding values,
                      Precision precision = Precision::kExact) {
  return kvx::Cache({.layers = {{heads, keys, values}},
                     .block_size = 32,
                     .exact_tokens = kvx::ExactTokens{},
                     .precision = precision});
}

// For kv4 these come from `read`, which the Python tests tie to the bytes.
std::vector<test::Row> stored_rows(kvx::Cache& cache, const kvx::Sequence& sequence,
                                   bool of_values) {
  const kvx::Planes planes = of_values ? cache.buffers(0).values : cache.buffers(0).keys;
  const kvx::Tensor floats = of_values ? sequence.read(0).values : sequence.read(0).keys;
  if (planes.format == Format::kKv4) return test::rows_of(floats);
  return test::stored_rows(planes, floats.shape[0], floats.shape[2]);
}

bool has_fast_kernels(Format format) {
  return format != Format::kFloat32 && format != Format::kBFloat16 && format != Format::kFp8;
}

struct Case {
  int tokens, queries, group, dim, value_dim;
  bool options;  // a mask, a soft cap and sink logits
};

// Rounding 32 weights to 7 bits moves a result here with a standard deviation of up to 0.015.
double tolerance_of(Format format, Precision precision) {
  const bool has_integers = format == Format::kInt8 || format >= Format::kQ8_0;
  if (precision == Precision::kExact) return has_integers ? 2e-4 : 2e-5;
  if (has_integers) return 4 * 0.015;
  return format == Format::kFloat16 ? 2e-3 : 2e-5;
}

void check_attention(Format format, Precision precision, const Case& c) {
  constexpr int kHeads = 2;
  const int query_heads = kHeads * c.group;
  Floats q(c.queries, query_heads, c.dim, 1), k(c.tokens, kHeads, c.dim, 2);
  Floats v(c.tokens, kHeads, c.value_dim, 3), mask(1, c.queries, c.tokens, 4),
      sinks(1, 1, query_heads, 5);
  for (float& term : mask.values) term = term < -1 ? -INFINITY : term;
  const kvx::Tensor mask_tensor = mask.tensor();
  const kvx::Tensor sink_tensor(sinks.values.data(), kvx::kFloat32, {query_heads});
  kvx::AttendOptions options{.return_lse = true};
  if (c.options) {
    options = {.mask = &mask_tensor, .softcap = 2, .sink_logits = &sink_tensor, .return_lse = true};
  }
  const double tolerance = tolerance_of(format, precision);

  std::vector<test::Row> expected;
  for_each_isa([&](std::string_view isa) {
    kvx::Cache cache = make_cache(kHeads, {c.dim, format}, {c.value_dim, format}, precision);
    kvx::Sequence sequence = cache.sequence();
    sequence.append(0, k.tensor(), v.tensor());
    // All instruction sets store the same bytes, so one model serves them all.
    if (expected.empty()) {
      const auto keys = stored_rows(cache, sequence, false);
      const auto values = stored_rows(cache, sequence, true);
      for (int row = 0; row < c.queries * query_heads; ++row) {
        const int query = row / query_heads, head = row % query_heads;
        test::Row scores;
        std::vector<const test::Row*> seen;
        for (int t = 0; t <= c.tokens - c.queries + query; ++t) {
          const int own = t * kHeads + head / c.group;
          double score = 0;
          for (int i = 0; i < c.dim; ++i) score += q.row(query, head)[i] * keys[own][i];
          score /= std::sqrt(c.dim);
          scores.push_back(c.options ? 2 * std::tanh(score / 2) + mask.row(0, query)[t] : score);
          seen.push_back(&values[own]);
        }
        expected.push_back(
            test::softmax_mean(scores, seen, c.options ? sinks.values[head] : -INFINITY));
      }
    }
    const kvx::Attention result = sequence.attend(0, q.tensor(), options);
    const auto* out = reinterpret_cast<const float*>(result.out.bytes());
    const auto* lse = reinterpret_cast<const float*>(result.lse->bytes());
    for (size_t row = 0; row < expected.size(); ++row) {
      for (int i = 0; i <= c.value_dim; ++i) {
        const double got = i < c.value_dim ? out[row * c.value_dim + i] : lse[row];
        CHECK(std::abs(got - expected[row][i]) < tolerance, isa, " ", kvx::format_name(format),
              " group ", c.group, " dim ", c.dim, " row ", row, ": ", got, " for ",
              expected[row][i]);
      }
    }
  });
}

}  // namespace

TEST(attention_agrees_with_float64) {
  const Case cases[] = {
      {37, 1, 1, 64, 32, false},   {37, 1, 2, 32, 64, true},   {37, 1, 3, 96, 96, false},
      {33, 1, 4, 128, 128, false}, {21, 2, 5, 32, 32, true},   {530, 1, 4, 32, 32, false},
      {530, 5, 3, 32, 32, true},   {61, 61, 1, 64, 32, false}, {50, 13, 3, 32, 96, true},
      {19, 1, 7, 80, 100, false},  {19, 9, 2, 100, 35, true},  {19, 1, 2, 6, 3, false},
  };
  for (const kvx::FormatInfo& format : kvx::kFormats) {
    for (const Case& c : cases) {
      if (!format.takes_size(c.dim) || !format.takes_size(c.value_dim)) continue;
      check_attention(format.format, Precision::kExact, c);
      if (has_fast_kernels(format.format)) check_attention(format.format, Precision::kFast, c);
    }
  }
}

// tests/backend/test_fast.py has more kinds of data, for the instruction sets that Python can run.
TEST(fast_is_off_by_little_more_than_exact) {
  constexpr int kTokens = 200, kRows = 12, kDim = 64;
  Floats q(1, kRows, kDim, 1), k(kTokens, 1, kDim, 2), v(kTokens, 1, kDim, 3);
  const std::vector<test::Row> values = test::rows_of(v.tensor());
  std::vector<const test::Row*> seen;
  for (const test::Row& row : values) seen.push_back(&row);
  // With the sink, the first token has about as much weight as all others together.
  for (const bool has_sink : {false, true}) {
    for (int i = 0; has_sink && i < kDim; ++i) {
      for (int row = 0; row < kRows; ++row) q.row(0, row)[i] = q.row(0, row)[i] / 4 + 0.7f;
      k.row(0, 0)[i] = 1;
    }
    std::vector<test::Row> expected;
    for (int row = 0; row < kRows; ++row) {
      test::Row scores(kTokens);
      for (int i = 0; i < kTokens * kDim; ++i)
        scores[i / kDim] += double{q.row(0, row)[i % kDim]} * k.values[i] / std::sqrt(kDim);
      expected.push_back(test::softmax_mean(scores, seen, -INFINITY));
    }
    const auto error = [&](Format format, Precision precision) {
      kvx::Sequence sequence = make_cache(1, {kDim, format}, {kDim, format}, precision).sequence();
      sequence.append(0, k.tensor(), v.tensor());
      const std::vector<test::Row> out = test::rows_of(sequence.attend(0, q.tensor()).out);
      double squares = 0;
      for (int i = 0; i < kRows * kDim; ++i)
        squares += std::pow(out[i / kDim][i % kDim] - expected[i / kDim][i % kDim], 2);
      return std::sqrt(squares);
    };
    const std::pair<Format, double> limits[] = {{Format::kFloat16, 2}, {Format::kInt8, 1.5},
                                                {Format::kQ8_0, 1.5},  {Format::kQ4_0, 1.05},
                                                {Format::kInt4, 1.05}, {Format::kKv4, 1.05}};
    for_each_isa([&](std::string_view isa) {
      for (const auto& [format, limit] : limits) {
        const double ratio = error(format, Precision::kFast) / error(format, Precision::kExact);
        CHECK(ratio <= limit, isa, " ", kvx::format_name(format), " sink ", has_sink, ": ", ratio);
      }
    });
  }
}

// The Python tests tie the portable bytes to other quantizers; this ties all the others to those.
TEST(every_instruction_set_stores_and_reads_the_same) {
  constexpr int kTokens = 60, kDim = 96;
  Floats x(kTokens, 1, kDim, 1);
  for (int t = 0; t < kTokens; ++t) {
    for (int i = 0; i < kDim; ++i) {
      float& value = x.row(t, 0)[i];
      value = t < 40 ? std::ldexp(value, 2 * t - 50) : std::round(value * 127) / 2;  // ties
      if (t >= 40 && i % 32 == 0) value = t % 2 ? 127 : -127;
      if (t == kTokens - 1) value = 0;
    }
  }
  for (const kvx::FormatInfo& format : kvx::kFormats) {
    std::vector<test::Row> first;
    for_each_isa([&](std::string_view isa) {
      kvx::Cache cache = make_cache(1, {kDim, format.format}, {kDim, format.format});
      kvx::Sequence sequence = cache.sequence();
      sequence.append(0, x.tensor(), x.tensor());
      const auto rows = stored_rows(cache, sequence, false);
      if (first.empty()) first = rows;
      CHECK(rows == first, isa, " ", format.name);
      const kvx::Tensor keys = sequence.read(0).keys;
      for (int t = 0; t < kTokens; ++t) {
        double size = 0;
        for (double value : rows[t]) size = std::max(size, std::abs(value));
        for (int i = 0; i < kDim; ++i) {
          const float value = reinterpret_cast<const float*>(keys.bytes())[t * kDim + i];
          CHECK(std::abs(value - rows[t][i]) <= 1e-6 * size, isa, " ", format.name, " token ", t);
        }
      }
    });
  }
}

TEST(nan_spoils_only_the_queries_that_see_it) {
  Floats q(20, 2, 32, 1), x(20, 1, 32, 2);
  x.row(19, 0)[3] = NAN;
  for (const kvx::FormatInfo& format : kvx::kFormats) {
    for_each_isa([&](std::string_view isa) {
      kvx::Sequence sequence = make_cache(1, {32, format.format}, {32, format.format}).sequence();
      sequence.append(0, x.tensor(), x.tensor());
      for (const int queries : {2, 20}) {
        const kvx::Tensor out =
            sequence.attend(0, {q.values.data(), kvx::kFloat32, {queries, 2, 32}}).out;
        for (int i = 0; i < queries * 64; ++i) {
          const bool spoiled = std::isnan(reinterpret_cast<const float*>(out.bytes())[i]);
          CHECK(spoiled == (i / 64 == queries - 1), isa, " ", format.name, " value ", i);
        }
      }
    });
  }
}

// The Python tests tie this CPU's results to the float64 model; this ties the emulated ones to
// those.
TEST(every_instruction_set_chooses_and_weighs_the_same) {
  Floats q(40, 6, 40, 1), x(300, 2, 40, 2);
  const kvx::Tensor last(q.values.data(), kvx::kFloat32, {1, 6, 40});
  for (int kind = 0; kind < 5; ++kind) {
    std::vector<int32_t> first_blocks;
    std::vector<float> first_numbers;
    for_each_isa([&](std::string_view isa) {
      const kvx::SparseRule rule{kvx::Retrieval(kind % 3), 50, 4, 32};
      kvx::Cache cache({.layers = {{2, {40, Format::kInt4}, {40}}},
                        .block_size = 4,
                        .sparse = kvx::SparseOptions{kvx::Anchor(kind), 2, rule}});
      kvx::Sequence sequence = cache.sequence();
      sequence.append(0, x.tensor(), x.tensor());
      sequence.attend(0, q.tensor(), {.importance = true});
      std::vector<float> numbers;
      for (const kvx::Tensor& tensor :
           {sequence.attend(0, last, {.importance = true}).out, sequence.read_importance(0)}) {
        const auto* const values = reinterpret_cast<const float*>(tensor.bytes());
        numbers.insert(numbers.end(), values, values + tensor.size());
      }
      const kvx::Tensor chosen = *sequence.chosen_blocks(0);
      const auto* const blocks = reinterpret_cast<const int32_t*>(chosen.bytes());
      if (first_blocks.empty())
        first_blocks.assign(blocks, blocks + chosen.size()), first_numbers = numbers;
      CHECK(std::ranges::equal(first_blocks, std::span(blocks, chosen.size())), isa, " anchor ",
            kind);
      for (size_t i = 0; i < numbers.size(); ++i) {
        CHECK(std::abs(numbers[i] - first_numbers[i]) < 2e-4, isa, " anchor ", kind, " number ", i);
      }
    });
  }
}

// The same for sketches. Their products are whole numbers, so only a token at the bar may differ.
TEST(every_instruction_set_picks_by_sketches_alike) {
  const Case cases[] = {{1500, 1, 1, 64, 32, false},
                        {1500, 1, 3, 40, 96, true},
                        {1500, 1, 4, 128, 128, false},
                        {1500, 1, 6, 256, 64, true}};
  kvx::SparseOptions sparse = kvx::SparseOptions::sketch();
  sparse.rule.threshold = 10;
  for (const Format format : {Format::kFloat16, Format::kInt8, Format::kKv4}) {
    for (const Case& c : cases) {
      Floats q(1, c.group, c.dim, 1), k(c.tokens, 1, c.dim, 2), v(c.tokens, 1, c.value_dim, 3);
      for (float& number : q.values) number *= 4;
      const kvx::AttendOptions capped{.softcap = 20, .alibi = 60};
      std::vector<test::Row> first_out;
      int64_t first_count = 0;
      for_each_isa([&](std::string_view isa) {
        kvx::Cache cache({.layers = {{1, {c.dim, format}, {c.value_dim, format}}},
                          .block_size = c.options ? 80 : 64,
                          .sparse = sparse,
                          .precision = Precision::kExact});
        kvx::Sequence sequence = cache.sequence();
        sequence.append(0, k.tensor(), v.tensor());
        const auto out = test::rows_of(
            sequence.attend(0, q.tensor(), c.options ? capped : kvx::AttendOptions{}).out);
        const int64_t count = *reinterpret_cast<int64_t*>(sequence.tokens_read(0)->bytes());
        if (first_out.empty()) {
          first_out = out;
          first_count = count;
        }
        CHECK(count < c.tokens / 2 && std::abs(count - first_count) <= 1, isa, " dim ", c.dim, ": ",
              count, " for ", first_count);
        // A token at the bar has a weight of 10 / 1500, and values of up to 3.
        const double tolerance = count == first_count ? 2e-3 : 0.02;
        for (int i = 0; i < c.group * c.value_dim; ++i) {
          const double difference =
              out[i / c.value_dim][i % c.value_dim] - first_out[i / c.value_dim][i % c.value_dim];
          CHECK(std::abs(difference) < tolerance, isa, " ", kvx::format_name(format), " dim ",
                c.dim, ": ", difference);
        }
      });
    }
  }
}
