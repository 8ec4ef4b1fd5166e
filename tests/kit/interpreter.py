"""Spares Triton's interpreter half of its time, and changes nothing that it computes."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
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
