// Turns torch tensors and the named tuples of fastlm/options.py into the structs of this folder. Tensors
// cross by DLPack's C exchange table, so one binary serves every torch release.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <type_traits>

#include "common/options.h"

namespace fastlm::binding {

namespace py = pybind11;

struct Torch {
  PyTypeObject* tensor_type;
  const DLPackExchangeAPI* exchange;
  PyObject* declined;
  bool on_gpu;  // where this module's tensors must live
};
inline Torch torch;

// Each module calls this first.
inline void initialise(bool on_gpu) {
  py::object tensor_type = py::module_::import("torch").attr("Tensor");
  const py::capsule table = tensor_type.attr("__dlpack_c_exchange_api__");
  py::object declined = py::module_::import("fastlm.backends.contract").attr("Declined");
  torch = {reinterpret_cast<PyTypeObject*>(tensor_type.release().ptr()),
           table.get_pointer<DLPackExchangeAPI>(), declined.release().ptr(), on_gpu};
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const Declined& reason) {
      PyErr_SetString(torch.declined, reason.what());
    }
  });
}

inline DType dtype_of(DLDataType type) {
  if (type.code == kDLFloat && type.bits == 32) return DType::float32;
  if (type.code == kDLFloat && type.bits == 16) return DType::float16;
  if (type.code == kDLBfloat && type.bits == 16) return DType::bfloat16;
  if (type.code == kDLInt && type.bits == 32) return DType::int32;
  if (type.code == kDLInt && type.bits == 64) return DType::int64;
  if (type.code == kDLBool) return DType::boolean;
  throw py::type_error("a tensor has a dtype that no kernel reads");
}

template <class Number>
  requires std::is_arithmetic_v<Number>
void read(py::handle source, Number& number) {
  py::detail::make_caster<Number> caster;
  if (!caster.load(source, true)) {
    const py::str message = "an option is {!r:.40}; expected a number that fits a C++ {}";
    throw py::type_error(message.format(source, py::type_id<Number>()));
  }
  number = py::detail::cast_op<Number>(caster);
}

inline void read(py::handle source, Tensor& tensor) {
  tensor = {};
  if (source.is_none()) return;
  if (!PyObject_TypeCheck(source.ptr(), torch.tensor_type)) throw py::type_error("expected a tensor or None");
  DLTensor view;
  if (torch.exchange->dltensor_from_py_object_no_sync(source.ptr(), &view)) throw py::error_already_set();
  require(view.ndim <= 4, "a tensor has more than 4 dimensions");
  require(view.device.device_type == (torch.on_gpu ? kDLCUDA : kDLCPU), "a tensor is on the wrong device");
  tensor.data = static_cast<char*>(view.data) + view.byte_offset;
  tensor.device = torch.on_gpu ? view.device.device_id : -1;
  tensor.ndim = view.ndim;
  tensor.dtype = dtype_of(view.dtype);
  bool empty = false;
  for (int dimension = 0; dimension < view.ndim; ++dimension) {
    tensor.shape[dimension] = view.shape[dimension];
    tensor.stride[dimension] = view.shape[dimension] == 1 ? 0 : view.strides[dimension];
    empty |= view.shape[dimension] == 0;
  }
  require(tensor.data || empty, "a tensor has no memory");
}

// A contiguous tensor [..., width] of 3 or 4 dimensions is seen as [rows, width], which spares Python a view.
inline void read(py::handle source, Rows& rows) {
  read(source, static_cast<Tensor&>(rows));
  if (rows.ndim <= 2) return;
  int64_t count = 1;
  for (int dimension = rows.ndim - 1; dimension >= 0; --dimension) {
    require(rows.shape[dimension] == 1 || rows.stride[dimension] == count,
            "rows of more than 2 dimensions must be contiguous");
    count *= rows.shape[dimension];
  }
  require(count > 0, "rows must not be empty");
  const int64_t width = rows.shape[rows.ndim - 1];
  rows = {{rows.data,
           {count / width, width},
           {count > width ? width : 0, width > 1},
           rows.device,
           2,
           rows.dtype}};
}

template <class Value, class Stored>
void read(py::handle source, PerRow<Value, Stored>& option) {
  option = {};
  if (!PyObject_TypeCheck(source.ptr(), torch.tensor_type)) return read(source, option.value);
  Tensor tensor;
  read(source, tensor);
  require(tensor.is(std::is_integral_v<Stored> ? DType::int64 : DType::float32, {tensor.shape[0]}),
          "an option's tensor must be contiguous [rows], float32 for a float and int64 for an int");
  option.values = tensor.at<const Stored>();
  option.count = tensor.shape[0];
}

inline void read(py::handle source, Activation& activation) {
  int number;
  read(source, number);
  activation = static_cast<Activation>(number);
  require(activation >= Activation::identity && activation <= Activation::relu, "unknown activation");
}

inline void read(py::handle source, py::handle& unread) {
  unread = source;
}

template <class... Fields>
void read_fields(py::handle source, Fields&... fields) {
  if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != sizeof...(fields)) {
    throw py::type_error("expected one of the named tuples of fastlm.options");
  }
  int position = 0;
  (read(PyTuple_GET_ITEM(source.ptr(), position++), fields), ...);
}

inline void read(py::handle source, AttentionOptions& to) {
  read_fields(source, to.scale, to.left, to.right, to.softcap, to.mask, to.key_mask, to.bias, to.alibi_slopes,
              to.sinks, to.dropout_p, to.dropout_seed, to.query_starts, to.key_starts, to.max_queries,
              to.max_keys, to.key_lengths, to.page_table);
}

inline void read(py::handle source, CacheUpdate& to) {
  read_fields(source, to.k, to.v, to.cos, to.sin);
}

inline void read(py::handle source, NormOptions& to) {
  read_fields(source, to.weight, to.bias, to.eps, to.center);
}

inline void read(py::handle source, LinearOptions& to) {
  py::handle norm;
  read_fields(source, to.bias, norm, to.activation, to.gated, to.residual);
  to.has_norm = !norm.is_none();
  if (to.has_norm) read(norm, to.norm);
}

inline void read(py::handle source, SamplingOptions& to) {
  read_fields(source, to.temperature, to.top_k, to.top_p, to.min_p, to.seed, to.offset);
}

template <class T>
concept Readable = !std::is_arithmetic_v<T> && !std::is_base_of_v<py::handle, T> &&
                   requires(py::handle source, T& value) { read(source, value); };

}  // namespace fastlm::binding

template <fastlm::binding::Readable T>
struct pybind11::detail::type_caster<T> {
  PYBIND11_TYPE_CASTER(T, const_name("object"));

  bool load(handle source, bool) {
    fastlm::binding::read(source, value);
    return true;
  }
};
