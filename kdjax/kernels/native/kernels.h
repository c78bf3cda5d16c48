// What the FFI handlers ask of a kernel. A kernel maps each row by itself, with shared weights.
#pragma once

#include <cstdint>

namespace kdjax {

using Index = std::int64_t;

// Rows are handed out in blocks of this many, so that the order of a sum never depends on threads.
constexpr Index kBlockRows = 8;

// Some consecutive rows of one run. A pointer that the call has no use for is null.
struct Rows {
  const Index* sizes;  // what these mean is up to the kernel
  Index count;
  const float* weights;
  const float* x;
  const std::int32_t* lengths;
  float* saved;     // written by the forward pass for the backward pass
  float* y;         // the output of the forward pass, or its gradient in the backward pass
  float* dweights;  // added to
  float* dx;
};

struct RowCost {
  Index saved_floats;
  Index multiplications;
};

struct Kernel {
  RowCost (*cost)(const Index* sizes);
  void (*forward)(const Rows&);
  void (*backward)(const Rows&);
};

// Each kernel's source is compiled once into each of these namespaces.
namespace portable { extern const Kernel lstm, convolution; }
namespace avx2 { extern const Kernel lstm, convolution; }
namespace avx512 { extern const Kernel lstm, convolution; }

}  // namespace kdjax
