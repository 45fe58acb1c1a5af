// The types that all kernels use, and the constants of one build.
#pragma once

// Written by cupy_ep/plan for each build. It has the values in namespace `given`, each of which is
// declared and explained in the file that it is about.
#include "given.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Payloads move as integers, so that no bit of them is ever changed.
struct alignas(16) Vector {
  u32 word[4];
};

constexpr int kCacheLineBytes = 128;

// Describes a matrix to the TMA. The driver fills it in.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// What tensor cores multiply.
enum class Operand { kE4m3, kBfloat16, kFloat16 };
