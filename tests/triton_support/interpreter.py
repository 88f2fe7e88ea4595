"""Makes Triton's interpreter compute what a GPU computes.

The interpreter holds bfloat16 as uint16 and does integer arithmetic on it, so every such operation is sent
through float32 here and rounded to nearest even. A few places where it is kinder than a GPU are closed too.
"""

import dataclasses
import functools
import warnings

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


@functools.cache
def repair():
    """Patches the interpreter for the rest of this process."""
    _repair_bfloat16()
    _repair_scalars()
    _follow_the_gpu_on_nan()
    _skip_idle_work()


def _wraps(owner, name):
    """Replaces owner.name by the decorated function, which gets the original as its first argument."""

    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))

    return install


def _is_bfloat16(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widen(value):
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(value):
    rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _repair_bfloat16():
    def through_float32(original, builder, *arguments):
        result = original(builder, *map(_widen, arguments))
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return _narrow(result) if _is_bfloat16(arguments[0]) else result

    for name in ("binary_op", "unary_op", "create_fma", "create_clampf"):
        _wraps(InterpreterBuilder, name)(through_float32)

    @_wraps(InterpreterBuilder, "create_dot")
    def dot(original, builder, *arguments):
        return original(builder, *map(_widen, arguments))

    @_wraps(InterpreterBuilder, "cast_impl")
    def cast(original, builder, source, dtype):
        return (
            _narrow(_widen(source))
            if dtype.scalar == tl.bfloat16
            else original(builder, _widen(source), dtype)
        )

    InterpreterBuilder.get_bf16 = lambda builder, value: _narrow(builder.get_fp32(value))


def _repair_scalars():
    @_wraps(interpreter, "_implicit_cvt")
    def argument(original, value):
        # A float reaches a compiled kernel as float32; the interpreter would leave it a Python double.
        if isinstance(value, float):
            dtype, held_as = tl.float32, np.float32
        elif isinstance(value, bool):
            dtype, held_as = tl.int1, np.bool_
        elif isinstance(value, int) and 2**31 <= value < 2**32:
            dtype, held_as = tl.int64, np.int64
        else:
            return original(value)
        return tl.tensor(TensorHandle(np.array([value], dtype=held_as), dtype), dtype)

    @_wraps(interpreter, "_patch_lang_tensor")
    def loop_bounds(original, tensor, scope):
        # Triton 3.6 calls int() on an array of one element, which numpy refuses from 2.4 on.
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _follow_the_gpu_on_nan():
    InterpreterBuilder.create_maxnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmax)
    InterpreterBuilder.create_minnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmin)

    @_wraps(InterpreterBuilder, "create_masked_load")
    def load(original, builder, pointers, mask, other, *arguments, **keywords):
        # What a masked load without `other` yields is undefined, so it must not pass for zero.
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating():
            poison = TensorHandle(np.full(pointers.data.shape, np.nan, dtype=np.float32), tl.float32)
            other = builder.cast_impl(poison, dtype)
        return original(builder, pointers, mask, other, *arguments, **keywords)

    @_wraps(GridExecutor, "__call__")
    def quietly(original, *arguments, **keywords):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return original(*arguments, **keywords)


def _skip_idle_work():
    """Most of the interpreter's time goes into overflow checks that only debug mode reads, and into scanning
    triton.language anew at every call of a helper."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patched_modules = set()

    @_wraps(GridExecutor, "__call__")
    def launch(original, *arguments, **keywords):
        patched_modules.clear()
        return original(*arguments, **keywords)

    @_wraps(interpreter, "_patch_lang")
    def patch(original, function):
        if function.__module__ in patched_modules:
            return interpreter._LangPatchScope()
        patched_modules.add(function.__module__)
        return original(function)
