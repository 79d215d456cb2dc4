// The kernels against plain loops in double precision. Each array is an allocation of its exact size, so that
// AddressSanitizer sees any step past its end.

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#if defined(IMITATE_VNNI)  // for a processor without it, from the instruction's definition
#define VNNI imitated_vnni
template <class Register>
Register imitated_vnni(Register sums, Register codes, Register inputs) {
  int32_t lanes[sizeof sums / 4];
  uint8_t left[sizeof sums];
  int8_t right[sizeof sums];
  std::memcpy(lanes, &sums, sizeof sums), std::memcpy(left, &codes, sizeof sums),
      std::memcpy(right, &inputs, sizeof sums);
  for (size_t i = 0; i < sizeof sums; ++i) lanes[i / 4] += left[i] * right[i];
  std::memcpy(&sums, lanes, sizeof sums);
  return sums;
}
#endif

#include "attention.h"
#include "integer_linear.h"
#include "linear.h"
#include "norm.h"
#include "product.h"
#include "swiglu.h"
#include "widened_linear.h"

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

// The value of a float with so many bits of exponent and of mantissa, from its definition.
double small_float(unsigned bits, int exponent_bits, int mantissa_bits) {
  int top = (1 << exponent_bits) - 1, exponent = bits >> mantissa_bits & top, mantissa = bits % (1 << mantissa_bits);
  double size =
      std::ldexp(mantissa + (exponent ? 1 << mantissa_bits : 0), std::max(exponent, 1) - top / 2 - mantissa_bits);
  if (exponent == top && (exponent_bits > 4 || mantissa == 7)) size = mantissa ? NAN : INFINITY;
  return bits >> (exponent_bits + mantissa_bits) & 1 ? -size : size;
}

// Numbers in a format, near to some floats, with their exact values.
template <class Format>
struct Held {
  std::vector<typename Format::Stored> stored;
  std::vector<double> exact;

  explicit Held(const std::vector<float>& values) : stored(values.size()), exact(values.size()) {
    for (size_t i = 0; i < values.size(); ++i) {
      uint32_t bits = load<uint32_t>(&values[i]);
      if constexpr (std::is_same_v<Format, Float32>) {
        exact[i] = stored[i] = values[i];
      } else if constexpr (std::is_same_v<Format, BFloat16>) {
        stored[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16, exact[i] = small_float(stored[i], 8, 7);
      } else {
        int exponent = std::clamp(int(bits >> 23 & 255) - 112, 0, 31);
        stored[i] = (bits >> 31) << 15 | exponent << 10 | (bits >> 13 & 1023), exact[i] = small_float(stored[i], 5, 10);
      }
    }
  }
};

// A token's result must be the same to the bit when it is multiplied alone.
template <class Multiply>
std::vector<float> together_and_alone(const std::vector<float>& inputs, Size tokens, Size rows,
                                      const Multiply& multiply) {
  std::vector<float> outputs(tokens * rows, 1e9), alone(rows);
  Size width = inputs.size() / tokens, token = between(0, tokens - 1);
  Product{inputs.data(), nullptr, outputs.data(), tokens, rows, width}.in_batches(
      1, [&](Size, const float* given, float* found, Size count) { multiply(given, found, count); });
  multiply(inputs.data() + token * width, alone.data(), 1);
  for (Size row = 0; row < rows; ++row) {
    float together = outputs[token * rows + row];
    expect("a token alone", alone[row] == together || (std::isnan(alone[row]) && std::isnan(together)), 1, 0);
  }
  return outputs;
}

template <class Format>
void check_linear(Size tokens, Size rows, Size width, bool spoilt) {
  std::vector<float> inputs = noise(tokens * width, spoilt);
  Held<Format> weight(noise(rows * width, spoilt));
  Held<std::conditional_t<std::is_same_v<Format, BFloat16>, BFloat16, Float32>> rounded(inputs);
  Pool pool;
  auto outputs = together_and_alone(inputs, tokens, rows, [&](const float* given, float* found, Size count) {
    Linear<Format>{given, weight.stored.data(), found, count, rows, width}.run(pool);
  });
  for (Size at = 0; at < tokens * rows; ++at) {
    double sum = 0;
    for (Size i = 0; i < width; ++i) sum += rounded.exact[at / rows * width + i] * weight.exact[at % rows * width + i];
    expect("linear", outputs[at], sum, width);
  }
}

// A factor of a random type, in panels.
struct HeldFactor {
  Size groups;
  Type type = Type(between(0, 4));
  std::vector<uint8_t> bytes;
  std::vector<double> exact;

  HeldFactor(Size panels, Size groups) : groups(groups) {
    auto values = noise(panels * groups * kPanel);
    auto take = [&](const auto& held) {
      auto first = reinterpret_cast<const uint8_t*>(held.stored.data());
      bytes = {first, first + held.stored.size() * sizeof held.stored[0]}, exact = held.exact;
    };
    if (type == Type::kFloat32) take(Held<Float32>(values));
    else if (type == Type::kFloat16) take(Held<Float16>(values));
    else if (type == Type::kBFloat16) take(Held<BFloat16>(values));
    else bytes.resize(values.size());
    for (size_t i = exact.size(); i < values.size(); ++i) {
      bytes[i] = between(0, 126) + 128 * between(0, 1);
      exact.push_back(type == Type::kInt8 ? int8_t(bytes[i]) : small_float(bytes[i], 4, 3));
    }
  }

  Factor factor() const { return groups ? Factor{bytes.data(), type, groups} : Factor{}; }
  double at(Size row, Size column, Size width, double absent) const {
    return groups ? exact[(row / kPanel * groups + column * groups / width) * kPanel + row % kPanel] : absent;
  }
};

struct Codes {
  Type type;
  int least, most, zero;
  std::vector<int8_t> table;
};

// If `extreme`, every product of a row is as large as it can be, and of one sign, which tries the width of each sum.
void check_quantized(const Codes& kind, Size tokens, bool in_floats, bool extreme) {
  Size rows = between(1, 70), panels = ceil_div(rows, kPanel), spans = between(1, 3), groups = spans * between(1, 3);
  int bits = kind.type == Type::kNibbles ? 4 : kind.type == Type::kFiveBits ? 5 : kind.type == Type::kSixBits ? 6 : 8;
  Size width = groups * 16 * (extreme ? 2 : between(1, 5));
  if (bits % 4 && width % 32) width *= 2;
  HeldFactor fine(panels, groups), coarse(panels, spans * between(0, 1));
  HeldFactor less(panels, between(0, 1) * (between(0, 1) ? groups : spans)),
      coarse_less(panels, less.groups ? between(0, 1) : 0);
  std::vector<uint8_t> codes(panels * kPanel * width * bits / 8);
  std::vector<double> values(rows * width);
  int largest = 0;
  auto value = [&](int code) { return (kind.table.empty() ? code : kind.table[code]) - kind.zero; };
  for (int code = kind.least; code <= kind.most; ++code) largest = std::max(largest, std::abs(value(code)));
  for (Size at = 0; at < rows * width; ++at) {
    Size row = at / width, column = at % width;
    auto put = [&](Size byte, unsigned field) {
      codes[(row / kPanel * width * bits / 8 + byte / 4 * 4) * kPanel + row % kPanel * 4 + byte % 4] |= field;
    };
    int code = extreme ? (row % 2 ? kind.least : kind.most) : between(kind.least, kind.most);
    if (kind.type == Type::kFloat8 && code % 128 == 127 && generator() % 64) code = 0;  // a few rows have a NaN
    if (bits % 4) {
      Size group = column / 32 * 4 * bits + column % 4, word = column % 32 / 4, place = word * (bits - 4);
      put(group + word / 2 * 4, (code & 15) << word % 2 * 4);
      put(group + (4 + place / 8) * 4, code >> 4 << place % 8);
    } else {
      put(column * bits / 8, unsigned(code) << column * bits % 8);
    }
    values[at] = kind.type == Type::kFloat8 ? small_float(code, 4, 3) : value(code);
  }
  QuantizedMatrix weight{codes.data(),
                         kind.type,
                         kind.table.empty() ? nullptr : kind.table.data(),
                         kind.zero,
                         largest,
                         {fine.factor(), coarse.factor()},
                         {less.factor(), coarse_less.factor()},
                         rows,
                         width};

  // These inputs survive rounding: whole numbers up to 127, times a power of two for each 32.
  std::vector<float> inputs(tokens * width);
  for (Size at = 0, power = 0; at < tokens * width; ++at) {
    if (at % width % 32 == 0) power = between(-9, -5);
    int sign = at / width % 2 ? -1 : 1, whole = extreme || at % 16 == 5 ? 127 * sign : between(-127, 127);
    inputs[at] = at / width % 5 == 3 && kind.type != Type::kFloat8 ? 0 : std::ldexp(whole, power);
  }
  if (tokens % 4 == 0) inputs[between(0, width - 1)] = generator() % 2 ? INFINITY : NAN;
  Pool pool;
  auto outputs = together_and_alone(inputs, tokens, rows, [&](const float* given, float* found, Size count) {
    if (in_floats) WidenedLinear{given, weight, found, count}.run(pool);
    else integer_linear(pool, given, weight, found, count);
  });
  for (Size at = 0; at < tokens * rows; ++at) {
    double sum = 0, sizes = 0;
    for (Size i = 0, row = at % rows; i < width; ++i) {
      double scaled = values[row * width + i] * fine.at(row, i, width, 1) * coarse.at(row, i, width, 1);
      double offset = less.at(row, i, width, 0) * coarse_less.at(row, i, width, 1),
             input = inputs[at / rows * width + i];
      sum += input * (scaled - offset), sizes += std::abs(input) * (std::abs(scaled) + std::abs(offset));
    }
    expect(in_floats ? "widened" : "integer", outputs[at], sum, std::isfinite(sizes) ? 1 + sizes : 0);
  }
}

void check_quantized() {
  std::vector<int8_t> e2m1{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  std::vector<int8_t> wide{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  Type nibbles = Type::kNibbles, bytes = Type::kInt8;
  std::vector<Codes> kinds{{nibbles, 0, 15, 0, {}},     {nibbles, 0, 15, 8, {}}, {nibbles, 0, 15, 12, e2m1},
                           {nibbles, 0, 15, 0, wide},   {bytes, 0, 31, 0, {}},   {bytes, 0, 31, 16, {}},
                           {bytes, 0, 63, 32, {}},      {bytes, 0, 63, 0, {}},   {bytes, -128, 127, 0, {}},
                           {bytes, -128, 127, -128, {}}};
  for (int zero : {0, 16}) kinds.push_back({Type::kFiveBits, 0, 31, zero, {}});
  for (int zero : {0, 32}) kinds.push_back({Type::kSixBits, 0, 63, zero, {}});
  for (Size tokens : {1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 95}) {
    for (const Codes& kind : kinds) {
      for (int way = 0; way < 3; ++way) check_quantized(kind, tokens, way == 0, way == 1);
    }
    check_quantized({Type::kFloat8, 0, 255, 0, {}}, tokens, true, false);
  }
}

template <class Format>
void check_norm(Size rows, Size width) {
  std::vector<float> inputs = noise(rows * width), outputs(rows * width);
  Held<Format> weight(noise(width));
  bool centred = width % 3 == 0;
  rms_norm<Format>(inputs.data(), weight.stored.data(), 0.01, 1, centred, outputs.data(), rows, width);
  for (Size at = 0; at < rows * width; ++at) {
    const float* row = &inputs[at / width * width];
    double mean = 0, squares = 0;
    for (Size i = 0; centred && i < width; ++i) mean += double(row[i]) / width;
    for (Size i = 0; i < width; ++i) squares += std::pow(row[i] - mean, 2);
    double normed = (inputs[at] - mean) / std::sqrt(squares / width + 0.01);
    expect("norm", outputs[at], normed * (weight.exact[at % width] + 1), 1);
  }
}

void check_swiglu(Size width) {
  std::vector<float> gates = noise(width), ups = noise(width), outputs(width);
  swiglu(gates.data(), ups.data(), outputs.data(), width);
  for (Size at = 0; at < width; ++at) {
    expect("swiglu", outputs[at], gates[at] / (1 + std::exp(-double(gates[at]))) * ups[at], 1);
  }
}

template <class Format>
void check_attention(Size dim, Size tokens, bool spoilt) {
  Size batch = 2, heads = 2, group = between(1, 3), slots[] = {between(1, 200), between(0, 70), tokens};
  float softcap = generator() % 2 * 2;
  std::vector<Held<Format>> keys, values;
  for (Size count : slots) {
    keys.emplace_back(noise(batch * heads * count * dim));
    values.emplace_back(noise(batch * heads * count * dim, spoilt));
  }
  Size columns = slots[1] + tokens;
  std::vector<int32_t> lengths{int32_t(between(0, slots[0])), int32_t(between(slots[0], 3 * slots[0]))};  // one wraps
  std::vector<int32_t> firsts(batch * tokens);
  for (int32_t& first : firsts) first = tokens % 2 ? between(-30, 100) : 0;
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

// A text's last token must get the same bits in a long call, which widens each block, as alone after the cache.
template <class Format>
void check_attention_alone(Size dim, Size rotary_dim) {
  Size length = between(64, 200), tokens = between(13, 90), all = length + tokens;
  Size key_dim = rotary_dim ? rotary_dim : dim, channels = dim + rotary_dim;
  Held<Format> keys(noise(all * key_dim)), values(noise(all * dim));
  std::vector<float> queries = noise(tokens * channels);
  auto last_output = [&](Size count) {
    auto part = [&](Size first, Size slots) {
      return typename Attention<Format>::KeyValues{&keys.stored[first * key_dim], &values.stored[first * dim], slots};
    };
    auto visible = std::make_unique<bool[]>(count * count);
    for (Size at = 0; at < count * count; ++at) visible[at] = at % count <= at / count;
    std::vector<int32_t> firsts(count), lengths{int32_t(all - count)};
    std::vector<float> outputs(count * dim);
    Pool pool;
    Attention<Format>{&queries[(tokens - count) * channels],
                      part(0, all - count),
                      part(0, 0),
                      part(all - count, count),
                      firsts.data(),
                      lengths.data(),
                      visible.get(),
                      0,
                      outputs.data(),
                      1,
                      1,
                      1,
                      count,
                      dim,
                      nullptr,
                      rotary_dim}
        .run(pool);
    return std::vector<float>(outputs.end() - dim, outputs.end());
  };
  expect("a query alone", last_output(tokens) == last_output(1), 1, 0);
}

template <class Format>
void check() {
  for (Size tokens = 1; tokens < 70; tokens += tokens < 33 ? 1 : 17)
    check_linear<Format>(tokens, between(1, 200), between(1, 140), tokens % 3 == 0);
  check_linear<Format>(9, 7, 40001, false);  // so wide that a panel has few rows
  for (Size dim : {1, 7, 16, 63, 64, 80, 128, 129}) {
    check_norm<Format>(3, dim);
    check_swiglu(dim);
    for (bool spoilt : {false, true}) check_attention<Format>(dim, between(1, 12), spoilt);
    check_attention<Format>(dim, between(13, 40), dim == 64);
    for (Size rotary_dim : {0, 24}) check_attention_alone<Format>(dim, rotary_dim);
  }
}

int main() {
  check<Float32>(), check<BFloat16>(), check<Float16>(), check_quantized();
  std::printf("%ld compared, %ld wrong\n", compared, wrong);
}
