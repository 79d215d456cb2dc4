// The kernels as XLA's custom calls. `native.py` builds this file, and the Python callers see to the shapes.

#include "attention.h"
#include "integer_linear.h"
#include "linear.h"
#include "norm.h"
#include "product.h"
#include "swiglu.h"
#include "widened_linear.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using namespace mcsd;

namespace {

using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using Pred = ffi::Buffer<ffi::PRED>;

template <class Format>
const typename Format::Stored* stored(const Any& buffer) {
  return static_cast<const typename Format::Stored*>(buffer.untyped_data());
}

// Calls `run` with the format of `buffer`.
template <class Run>
ffi::Error with_floats(const Any& buffer, const Run& run) {
  if (buffer.element_type() == ffi::F32) run(Float32{});
  else if (buffer.element_type() == ffi::BF16) run(BFloat16{});
  else if (buffer.element_type() == ffi::F16) run(Float16{});
  else return ffi::Error::InvalidArgument("the native kernels read float32, bfloat16 and float16");
  return ffi::Error::Success();
}

// For inputs [tokens, width] and outputs [tokens, rows]. With no `experts`, there is one matrix.
Product product_of(const F32& inputs, const S32& experts, ffi::Result<F32>& outputs) {
  auto given = inputs.dimensions();
  const int32_t* chosen = experts.element_count() ? experts.typed_data() : nullptr;
  return {inputs.typed_data(), chosen, outputs->typed_data(), given[0], outputs->dimensions()[1], given[1]};
}

// The weight is [experts, rows, width].
ffi::Error linear(ffi::ThreadPool pool, F32 inputs, S32 experts, Any weight, ffi::Result<F32> outputs) {
  Product product = product_of(inputs, experts, outputs);
  Size size = product.rows * product.width;
  return with_floats(weight, [&](auto format) {
    using Format = decltype(format);
    product.in_batches(weight.element_count() / size, [&](Size expert, const float* given, float* found, Size tokens) {
      Linear<Format>{given, stored<Format>(weight) + expert * size, found, tokens, product.rows, product.width}.run(
          pool);
    });
  });
}

Type type_of(const Any& buffer) {
  switch (buffer.element_type()) {
    case ffi::U8:
      return Type::kNibbles;
    case ffi::S8:
      return Type::kInt8;
    case ffi::F8E4M3FN:
      return Type::kFloat8;
    case ffi::F16:
      return Type::kFloat16;
    case ffi::BF16:
      return Type::kBFloat16;
    default:
      return Type::kFloat32;
  }
}

Type type_of_codes(const Any& codes, int bits) {
  if (codes.element_type() != ffi::U8 || bits <= 4) return type_of(codes);
  return bits == 5 ? Type::kFiveBits : Type::kSixBits;
}

// As `linear`, where each array of the weight is [experts, panels, its numbers in a panel]. An absent one is empty.
ffi::Error quantized_linear(ffi::ThreadPool pool, F32 inputs, S32 experts, Any codes, Any scales, Any coarse_scales,
                            Any offsets, Any coarse_offsets, ffi::Span<const int8_t> table, int32_t bits, int32_t zero,
                            int32_t largest, bool in_floats, ffi::Result<F32> outputs) {
  Product product = product_of(inputs, experts, outputs);
  Size matrices = codes.element_count() / codes.dimensions().back() / ceil_div(product.rows, kPanel);
  product.in_batches(matrices, [&](Size expert, const float* given, float* found, Size tokens) {
    auto own = [&](const Any& array) {
      return static_cast<const uint8_t*>(array.untyped_data()) + expert * (array.size_bytes() / matrices);
    };
    auto factor = [&](const Any& array) {
      return array.element_count() ? Factor{own(array), type_of(array), array.dimensions().back() / kPanel} : Factor{};
    };
    Factors by{factor(scales), factor(coarse_scales)}, less{factor(offsets), factor(coarse_offsets)};
    const int8_t* entries = table.size() ? table.begin() : nullptr;
    QuantizedMatrix weight{own(codes),   type_of_codes(codes, bits), entries, zero, largest, by, less, product.rows,
                           product.width};
    if (in_floats) WidenedLinear{given, weight, found, tokens}.run(pool);
    else integer_linear(pool, given, weight, found, tokens);
  });
  return ffi::Error::Success();
}

ffi::Error norm(F32 inputs, Any weight, float epsilon, float offset, bool centred, ffi::Result<F32> outputs) {
  Size width = weight.element_count(), rows = inputs.element_count() / width;
  return with_floats(weight, [&](auto format) {
    using Format = decltype(format);
    rms_norm<Format>(inputs.typed_data(), stored<Format>(weight), epsilon, offset, centred, outputs->typed_data(), rows,
                     width);
  });
}

ffi::Error gated_activation(ffi::ThreadPool pool, F32 inputs, ffi::Result<F32> outputs) {
  constexpr Size kValuesPerThread = 1 << 16;  // Fewer are done before a second thread could read them.
  if (outputs->element_count() == 0) return ffi::Error::Success();
  Size width = outputs->dimensions().back(), tokens = outputs->element_count() / width;
  parallel_for(pool, tokens, ceil_div(kValuesPerThread, width), [&](Size begin, Size end) {
    for (Size token = begin; token < end; ++token) {
      const float* gates = inputs.typed_data() + 2 * token * width;
      swiglu(gates, gates + width, outputs->typed_data() + token * width, width);
    }
  });
  return ffi::Error::Success();
}

ffi::Error attention(ffi::ThreadPool pool, F32 queries, Any keys, Any values, Any pending_keys, Any pending_values,
                     Any cached_keys, Any cached_values, S32 layer, S32 firsts, S32 lengths, Pred visible, F32 sinks,
                     float softcap, ffi::Result<F32> outputs) {
  auto shape = values.dimensions();
  Size batch = shape[0], kv_heads = shape[1], tokens = shape[2], dim = shape[3],
       group = queries.dimensions()[1] / kv_heads;
  return with_floats(keys, [&](auto format) {
    using Format = decltype(format);
    auto held = pending_keys.dimensions();  // The pending tokens of all layers are stacked.
    Size offset = std::clamp<Size>(*layer.typed_data(), 0, held[0] - 1) * batch * kv_heads * held[3];
    Attention<Format>{
        queries.typed_data(),
        {stored<Format>(cached_keys), stored<Format>(cached_values), cached_keys.dimensions()[2]},
        {stored<Format>(pending_keys) + offset * held[4], stored<Format>(pending_values) + offset * dim, held[3]},
        {stored<Format>(keys), stored<Format>(values), tokens},
        firsts.typed_data(),
        lengths.typed_data(),
        visible.typed_data(),
        softcap,
        outputs->typed_data(),
        batch,
        kv_heads,
        group,
        tokens,
        dim,
        sinks.element_count() ? sinks.typed_data() : nullptr,
        queries.dimensions()[3] - dim}
        .run(pool);
  });
}

// Returns the start of one layer of an array [layers, ...].
const char* layer_of(const Any& stacked, const S32& layer) {
  Size layers = stacked.dimensions()[0], index = std::clamp<Size>(*layer.typed_data(), 0, layers - 1);
  return static_cast<const char*>(stacked.untyped_data()) + index * (stacked.size_bytes() / layers);
}

// `written` is the memory of `slots`, which is [batch, heads, slots, dim]. It gets one layer of `added`.
ffi::Error write_slots(Any slots, Any added, S32 layer, S32 starts, ffi::Result<Any> written) {
  auto shape = slots.dimensions();
  Size count = added.dimensions()[3], bytes = shape[3] * ffi::ByteWidth(slots.element_type());
  const char* source = layer_of(added, layer);
  for (Size head = 0; head < shape[0] * shape[1]; ++head) {
    Size start = std::clamp<Size>(starts.typed_data()[head / shape[1]], 0, shape[2] - count);
    std::memcpy(static_cast<char*>(written->untyped_data()) + (head * shape[2] + start) * bytes,
                source + head * count * bytes, count * bytes);
  }
  return ffi::Error::Success();
}

// As `write_slots`, for a ring, and for only each row's first `counts` tokens.
ffi::Error write_around(Any ring, Any added, S32 layer, S32 starts, S32 counts, ffi::Result<Any> written) {
  auto shape = ring.dimensions();
  Size tokens = added.dimensions()[3], bytes = shape[3] * ffi::ByteWidth(ring.element_type());
  const char* source = layer_of(added, layer);
  for (Size head = 0; head < shape[0] * shape[1]; ++head) {
    Size row = head / shape[1], start = std::max(starts.typed_data()[row], 0);
    for (Size token = 0; token < std::min<Size>(counts.typed_data()[row], tokens); ++token) {
      std::memcpy(static_cast<char*>(written->untyped_data()) + (head * shape[2] + (start + token) % shape[2]) * bytes,
                  source + (head * tokens + token) * bytes, bytes);
    }
  }
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_linear, linear, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
    .Arg<F32>().Arg<S32>().Arg<Any>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_quantized_linear, quantized_linear, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
    .Arg<F32>().Arg<S32>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>()
    .Attr<ffi::Span<const int8_t>>("table").Attr<int32_t>("bits").Attr<int32_t>("zero").Attr<int32_t>("largest")
    .Attr<bool>("in_floats").Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_norm, norm, ffi::Ffi::Bind()
    .Arg<F32>().Arg<Any>().Attr<float>("epsilon").Attr<float>("offset").Attr<bool>("centred").Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_swiglu, gated_activation, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
    .Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_attention, attention, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
    .Arg<F32>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>()
    .Arg<S32>().Arg<S32>().Arg<S32>().Arg<Pred>().Arg<F32>().Attr<float>("softcap").Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_write, write_slots, ffi::Ffi::Bind()
    .Arg<Any>().Arg<Any>().Arg<S32>().Arg<S32>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_write_around, write_around, ffi::Ffi::Bind()
    .Arg<Any>().Arg<Any>().Arg<S32>().Arg<S32>().Arg<S32>().Ret<Any>());
