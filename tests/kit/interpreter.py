"""Spares Triton's interpreter most of its time, and changes nothing that it computes."""

from dataclasses import replace
from functools import cache
from operator import index

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def speed_up():
    _patch_once()
    _reuse_types()


def _patch_once():
    function, patched = interpreter.InterpretedFunction, set()
    run, call = function.run, function.__call__

    def run_afresh(self, *arguments, **options):
        patched.clear()
        return run(self, *arguments, **options)

    def call_patched(self, *arguments, **options):
        """It would patch the language again for every call of a helper."""
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    function.run, function.__call__ = run_afresh, call_patched
    builder = interpreter.interpreter_builder  # It computes overflow checks, and then drops them.
    builder.options = replace(builder.options, sanitize_overflow=False)


def _reuse_types():
    """Every operation would build and check the same few types and shapes again."""
    make_block, make_tensor, made = tl.block_type.__init__, tl.tensor.__init__, {}
    broadcast, numpy_dtype = TritonSemantic.broadcast_impl_value, cache(interpreter._get_np_dtype)

    def block(self, element, shape):
        if (key := (element.name, *map(index, shape))) not in made:
            make_block(self, element, shape)
            made[key] = vars(self).copy()
        self.__dict__ = made[key].copy()

    def tensor(self, handle, type):
        if type.name not in made:
            make_tensor(self, None, type)
            made[type.name] = vars(self).copy()
        self.__dict__ = made[type.name] | {"handle": handle}

    def broadcast_unless_alike(self, one, other):
        alike = (
            one.type.is_block() and other.type.is_block() and one.type.shape.values == other.type.shape.values
        )
        return (one, other) if alike else broadcast(self, one, other)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    TritonSemantic.broadcast_impl_value = broadcast_unless_alike
    interpreter._get_np_dtype = lambda dtype: numpy_dtype(
        tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar
    )
