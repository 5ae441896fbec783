// The element types and the operations of reductions.
#pragma once

#include "symgpu/platform.cuh"

namespace symgpu {

enum class Type : u8 { F16, BF16, F32, F64, I8, U8, I32, U32, I64, U64 };
enum class Operation : u8 { Sum, Mean, Product, Min, Max };

struct F16 {
  u16 bits;
};
struct BF16 {
  u16 bits;
};

// An element's bits, and the wider type that it accumulates in, so that a mean does not overflow.
template <class T, class W>
struct Integer {
  using Wide = W;
  static SYMGPU_FN W widen(u64 bits) { return W(T(bits)); }
  static SYMGPU_FN u64 narrow(W value) { return u64(value) & ~u64(0) >> (64 - 8 * sizeof(T)); }
};

template <class T>
struct Element;
template <>
struct Element<i8> : Integer<i8, i32> {};
template <>
struct Element<u8> : Integer<u8, u32> {};
template <>
struct Element<i32> : Integer<i32, i64> {};
template <>
struct Element<u32> : Integer<u32, u64> {};
template <>
struct Element<i64> : Integer<i64, i64> {};
template <>
struct Element<u64> : Integer<u64, u64> {};

template <>
struct Element<float> {
  using Wide = float;
  static SYMGPU_FN float widen(u32 bits) { return bit_cast<float>(bits); }
  static SYMGPU_FN u32 narrow(float value) { return bit_cast<u32>(value); }
};

template <>
struct Element<double> {
  using Wide = double;
  static SYMGPU_FN double widen(u64 bits) { return bit_cast<double>(bits); }
  static SYMGPU_FN u64 narrow(double value) { return bit_cast<u64>(value); }
};

template <>
struct Element<F16> {
  using Wide = float;
#if SYMGPU_HIP
  static SYMGPU_FN float widen(u32 bits) { return float(bit_cast<_Float16>(u16(bits))); }
  static SYMGPU_FN u32 narrow(float value) { return bit_cast<u16>(_Float16(value)); }
#else
  static SYMGPU_FN float widen(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  }
  static SYMGPU_FN u32 narrow(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
#endif
};

template <>
struct Element<BF16> {
  using Wide = float;
  static SYMGPU_FN float widen(u32 bits) { return bit_cast<float>(bits << 16); }
  // To nearest, ties to even. sm_70 has no instruction for it.
  static SYMGPU_FN u32 narrow(float value) {
    u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Signed overflow is undefined, so integers add and multiply as unsigned.
template <class W>
SYMGPU_FN auto wrapping(W value) {
  if constexpr (W(0.5) != W(0)) {
    return value;
  } else if constexpr (sizeof(W) == 4) {
    return u32(value);
  } else {
    return u64(value);
  }
}

// One step of a reduction, in an element's wide type. A mean adds here and divides at the end. Min and max give NaN
// if either side is one.
template <class W>
SYMGPU_FN W combine(Operation operation, W a, W b) {
  switch (operation) {
    case Operation::Product: return W(wrapping(a) * wrapping(b));
    case Operation::Min: return b < a || b != b ? b : a;
    case Operation::Max: return b > a || b != b ? b : a;
    default: return W(wrapping(a) + wrapping(b));
  }
}

// Runs `call(T)` for the element type T that `type` names.
#define SYMGPU_WITH_TYPE(type, call)     \
  switch (type) {                        \
    case Type::F16: call(F16); break;    \
    case Type::BF16: call(BF16); break;  \
    case Type::F32: call(float); break;  \
    case Type::F64: call(double); break; \
    case Type::I8: call(i8); break;      \
    case Type::U8: call(u8); break;      \
    case Type::I32: call(i32); break;    \
    case Type::U32: call(u32); break;    \
    case Type::I64: call(i64); break;    \
    default: call(u64); break;           \
  }

}  // namespace symgpu
