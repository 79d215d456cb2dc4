// The kernels as XLA's custom calls. `native.py` builds this file, and the Python callers see to the shapes.

#include "attention.h"
#include "linear.h"
#include "norm.h"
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
  else return ffi::Error::InvalidArgument("the native kernels read float32 and bfloat16");
  return ffi::Error::Success();
}

ffi::Error linear(ffi::ThreadPool pool, F32 inputs, Any weight, F32 scales, ffi::Result<F32> outputs) {
  Size width = inputs.dimensions().back(), tokens = inputs.element_count() / width,
       rows = weight.element_count() / width;
  auto run = [&](auto format) {
    using Format = decltype(format);
    const float* scaled_by = scales.element_count() ? scales.typed_data() : nullptr;
    Linear<Format>{inputs.typed_data(), stored<Format>(weight), scaled_by, outputs->typed_data(), tokens, rows, width}
        .run(pool);
  };
  if (weight.element_type() != ffi::S8) return with_floats(weight, run);
  run(Int8{});
  return ffi::Error::Success();
}

// Each run of tokens with one expert is a product with that expert's matrix.
ffi::Error grouped(ffi::ThreadPool pool, F32 inputs, S32 experts, Any weight, F32 gains, ffi::Result<F32> outputs) {
  Size tokens = inputs.dimensions()[0], width = inputs.dimensions()[1], rows = outputs->dimensions()[1];
  const int32_t* chosen = experts.typed_data();
  auto run = [&](auto format) {
    using Format = decltype(format);
    for (Size first = 0, end = 0; first < tokens; first = end) {
      while (end < tokens && chosen[end] == chosen[first]) ++end;
      Size row = std::clamp<Size>(chosen[first] * rows, 0, weight.element_count() / width - rows);
      const float *given = inputs.typed_data() + first * width,
                  *scales = gains.element_count() ? gains.typed_data() + row : nullptr;
      float* found = outputs->typed_data() + first * rows;
      Linear<Format>{given, stored<Format>(weight) + row * width, scales, found, end - first, rows, width}.run(pool);
    }
  };
  if (weight.element_type() != ffi::S8) return with_floats(weight, run);
  run(WidenedInt8{});
  return ffi::Error::Success();
}

ffi::Error norm(F32 inputs, Any weight, float epsilon, float offset, ffi::Result<F32> outputs) {
  Size width = weight.element_count(), rows = inputs.element_count() / width;
  return with_floats(weight, [&](auto format) {
    using Format = decltype(format);
    rms_norm<Format>(inputs.typed_data(), stored<Format>(weight), epsilon, offset, outputs->typed_data(), rows, width);
  });
}

ffi::Error attention(ffi::ThreadPool pool, F32 queries, Any keys, Any values, Any pending_keys, Any pending_values,
                     Any cached_keys, Any cached_values, S32 layer, S32 firsts, S32 lengths, Pred visible,
                     float softcap, ffi::Result<F32> outputs) {
  auto shape = keys.dimensions();
  Size batch = shape[0], kv_heads = shape[1], tokens = shape[2], dim = shape[3],
       group = queries.dimensions()[1] / kv_heads;
  return with_floats(keys, [&](auto format) {
    using Format = decltype(format);
    auto of_layer = [&](const Any& keys, const Any& values) -> typename Attention<Format>::KeyValues {
      Size layers = keys.dimensions()[0], slots = keys.dimensions()[3];
      Size offset = std::clamp<Size>(*layer.typed_data(), 0, layers - 1) * batch * kv_heads * slots * dim;
      return {stored<Format>(keys) + offset, stored<Format>(values) + offset, slots};
    };
    Attention<Format>{queries.typed_data(),
                      of_layer(cached_keys, cached_values),
                      of_layer(pending_keys, pending_values),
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
                      dim}
        .run(pool);
  });
}

// `written` is the memory of `slots`. All three are [layers, batch, heads, slots, dim].
ffi::Error write_slots(Any slots, Any added, S32 starts, ffi::Result<Any> written) {
  auto shape = slots.dimensions();
  Size count = added.dimensions()[3], bytes = shape[4] * ffi::ByteWidth(slots.element_type());
  for (Size head = 0; head < shape[0] * shape[1] * shape[2]; ++head) {
    Size start = std::clamp<Size>(starts.typed_data()[head / shape[2] % shape[1]], 0, shape[3] - count);
    std::memcpy(static_cast<char*>(written->untyped_data()) + (head * shape[3] + start) * bytes,
                static_cast<const char*>(added.untyped_data()) + head * count * bytes, count * bytes);
  }
  return ffi::Error::Success();
}

// As `write_slots`, for a ring, and for only each row's first `counts` tokens.
ffi::Error write_around(Any ring, Any added, S32 starts, S32 counts, ffi::Result<Any> written) {
  auto shape = ring.dimensions();
  Size tokens = added.dimensions()[3], bytes = shape[4] * ffi::ByteWidth(ring.element_type());
  for (Size head = 0; head < shape[0] * shape[1] * shape[2]; ++head) {
    Size row = head / shape[2] % shape[1], start = std::max(starts.typed_data()[row], 0);
    for (Size token = 0; token < std::min<Size>(counts.typed_data()[row], tokens); ++token) {
      std::memcpy(static_cast<char*>(written->untyped_data()) + (head * shape[3] + (start + token) % shape[3]) * bytes,
                  static_cast<const char*>(added.untyped_data()) + (head * tokens + token) * bytes, bytes);
    }
  }
  return ffi::Error::Success();
}

}  // namespace

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_linear, linear, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
    .Arg<F32>().Arg<Any>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_grouped, grouped, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
    .Arg<F32>().Arg<S32>().Arg<Any>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_norm, norm, ffi::Ffi::Bind()
    .Arg<F32>().Arg<Any>().Attr<float>("epsilon").Attr<float>("offset").Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_attention, attention, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
    .Arg<F32>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>()
    .Arg<S32>().Arg<S32>().Arg<S32>().Arg<Pred>().Attr<float>("softcap").Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_write, write_slots, ffi::Ffi::Bind()
    .Arg<Any>().Arg<Any>().Arg<S32>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(mcsd_write_around, write_around, ffi::Ffi::Bind()
    .Arg<Any>().Arg<Any>().Arg<S32>().Arg<S32>().Ret<Any>());
