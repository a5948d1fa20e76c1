from triton.runtime.interpreter import InterpretedFunction


def call_device_functions_quickly():
    """The interpreter patches all of `triton.language` again on each call. Once for each function is enough."""
    slow_call, seen = InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self)
        return slow_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call
