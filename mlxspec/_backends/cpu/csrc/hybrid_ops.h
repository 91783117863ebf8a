// The Python binding of the kernels for linear attention and for experts.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "expert_ops.h"
#include "recurrent_ops.h"

namespace mlxspec {

inline void bind_hybrid(nanobind::module_& m) {
  using nanobind::arg;
  m.def("gated_delta", gated_delta_op, arg(), arg().none(), arg(), arg().none());
  m.def("normed_delta", normed_delta_op, arg(), arg(), arg(), arg().none());
  m.def("convolve", convolve_op);
  m.def("short_convolution", short_convolution_op, arg(), arg(), arg(), arg().none());
  m.def("sigmoid", [](const mx::array& x) { return map_op("Logistic", x, sigmoid); });
  m.def("silu", [](const mx::array& x) { return map_op("SiLU", x, silu); });
  m.def("expert_matmul", expert_matmul_op);
  m.def("mixture", mixture_op);
}

}  // namespace mlxspec
