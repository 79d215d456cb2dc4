// The kernels against plain loops in double precision. Each array is an allocation of its exact size, so that
// AddressSanitizer sees any step past its end.

#include <cstdio>
#include <random>
#include <vector>

#include "attention.h"
#include "linear.h"
#include "norm.h"

using namespace mcsd;

struct Pool {
  std::vector<std::thread> helpers;
  Size num_threads() { return 3; }
  template <class Task>
  void Schedule(Task&& task) {
    helpers.emplace_back(task);
  }
  ~Pool() {
    for (auto& helper : helpers) helper.join();
  }
};

std::mt19937 generator(0);
long compared = 0, wrong = 0;

Size between(Size least, Size most) { return least + generator() % (most - least + 1); }

std::vector<float> noise(Size size, bool spoilt = false) {
  std::vector<float> values(size);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  if (spoilt && size)
    values[between(0, size - 1)] = NAN, values[between(0, size - 1)] = generator() % 2 ? INFINITY : NAN;
  return values;
}

// Rounding grows with the `terms` of a sum, whatever they come to.
void expect(const char* kernel, float got, double expected, Size terms) {
  ++compared;
  bool same =
      std::isfinite(expected) ? std::abs(got - expected) < 1e-6 * (terms + std::abs(expected)) : !std::isfinite(got);
  if (!same && ++wrong < 10) std::fprintf(stderr, "%s gave %g for %g\n", kernel, got, expected);
}

// Rows in a format, with the numbers that they stand for.
template <class Format>
struct Held {
  std::vector<typename Format::Stored> stored;
  std::vector<float> scales;
  std::vector<double> exact;

  Held(const std::vector<float>& values, Size width) : stored(values.size()), scales(values.size() / width) {
    for (size_t row = 0; row < scales.size(); ++row)
      scales[row] = Format::narrow(&values[row * width], width, &stored[row * width]);
    for (size_t i = 0; i < stored.size(); ++i) {
      if constexpr (std::is_same_v<Format, Int8>) exact.push_back(stored[i] * double{scales[i / width]});
      else exact.push_back(Format::value(stored[i]));
    }
  }
};

template <class Format, class Weights = Format, class Inputs = Format>
void check_linear(Size tokens, Size rows, Size width, bool spoilt) {
  std::vector<float> inputs = noise(tokens * width, spoilt), outputs(tokens * rows, 1e9);
  Held<Weights> weight(noise(rows * width, spoilt), width);
  Held<Inputs> rounded(inputs, width);
  const float* scales = std::is_same_v<Weights, Int8> ? weight.scales.data() : nullptr;
  Pool pool;
  Linear<Format>{inputs.data(), weight.stored.data(), scales, outputs.data(), tokens, rows, width}.run(pool);
  for (Size at = 0; at < tokens * rows; ++at) {
    double sum = 0;
    for (Size i = 0; i < width; ++i) sum += rounded.exact[at / rows * width + i] * weight.exact[at % rows * width + i];
    expect("linear", outputs[at], sum, width);
  }
}

template <class Format>
void check_norm(Size rows, Size width) {
  std::vector<float> inputs = noise(rows * width), outputs(rows * width);
  Held<Format> weight(noise(width), width);
  rms_norm<Format>(inputs.data(), weight.stored.data(), 0.01, 1, outputs.data(), rows, width);
  for (Size at = 0; at < rows * width; ++at) {
    double squares = 0;
    for (Size i = 0; i < width; ++i) squares += std::pow(inputs[at / width * width + i], 2);
    expect("norm", outputs[at], inputs[at] / std::sqrt(squares / width + 0.01) * (weight.exact[at % width] + 1), 1);
  }
}

template <class Format>
void check_attention(Size dim, bool spoilt) {
  Size batch = 2, heads = 2, group = between(1, 3), tokens = between(1, 12),
       slots[] = {between(1, 70), between(0, 35), tokens};
  float softcap = generator() % 2 * 2;
  std::vector<Held<Format>> keys, values;
  for (Size count : slots) {
    keys.emplace_back(noise(batch * heads * count * dim), dim);
    values.emplace_back(noise(batch * heads * count * dim, spoilt), dim);
  }
  Size columns = slots[1] + tokens;
  std::vector<int32_t> lengths{int32_t(between(0, slots[0])), int32_t(between(slots[0], 3 * slots[0]))};  // one wraps
  std::vector<int32_t> firsts(batch * tokens);
  for (int32_t& first : firsts) first = between(-30, 40);
  auto visible = std::make_unique<bool[]>(batch * tokens * columns);
  for (Size at = 0; at < batch * tokens * columns; ++at)
    visible[at] = generator() % 2 || at % columns == slots[1] + at / columns % tokens;
  std::vector<float> queries = noise(batch * heads * group * tokens * dim), outputs(queries.size());
  auto part = [&](int i) {
    return typename Attention<Format>::KeyValues{keys[i].stored.data(), values[i].stored.data(), slots[i]};
  };
  Pool pool;
  Attention<Format>{queries.data(), part(0),        part(1), part(2), firsts.data(), lengths.data(), visible.get(),
                    softcap,        outputs.data(), batch,   heads,   group,         tokens,         dim}
      .run(pool);

  for (Size query = 0; query < batch * heads * group * tokens; ++query) {
    Size head = query / (group * tokens), row = head / heads, token = row * tokens + query % tokens;
    std::vector<double> sum(dim);
    double mass = 0;
    for (int i = 0; i < 3; ++i) {
      for (Size slot = 0; slot < slots[i]; ++slot) {
        Size position = slot;
        while (position + slots[0] < lengths[row]) position += slots[0];
        bool is_cached = position >= firsts[token] && position < lengths[row];
        if (i ? !visible[token * columns + (i - 1) * slots[1] + slot] : !is_cached) continue;
        Size at = (head * slots[i] + slot) * dim;
        double score = 0;
        for (Size d = 0; d < dim; ++d) score += queries[query * dim + d] * keys[i].exact[at + d];
        double weight = std::exp(softcap ? softcap * std::tanh(score / softcap) : score);
        mass += weight;
        for (Size d = 0; d < dim; ++d) sum[d] += weight * values[i].exact[at + d];
      }
    }
    for (Size d = 0; d < dim; ++d) expect("attention", outputs[query * dim + d], sum[d] / mass, dim + 8);
  }
}

template <class Format>
void check() {
  for (Size tokens = 1; tokens < 70; tokens += tokens < 33 ? 1 : 17)
    check_linear<Format>(tokens, between(1, 200), between(1, 140), tokens % 3 == 0);
  check_linear<Format>(5, 7, 40000, false);  // so wide that a panel has few rows
  if constexpr (!std::is_same_v<Format, Int8>) {
    for (Size dim : {1, 7, 16, 63, 64, 80, 128, 129}) {
      check_norm<Format>(3, dim);
      for (bool spoilt : {false, true}) check_attention<Format>(dim, spoilt);
    }
  }
}

int main() {
  check<Float32>(), check<BFloat16>(), check<Int8>();
  for (Size tokens = 1; tokens < 40; tokens += 2)
    check_linear<WidenedInt8, Int8, Float32>(tokens, between(1, 200), between(1, 140), tokens % 3 == 0);
  std::printf("%ld compared, %ld wrong\n", compared, wrong);
}
