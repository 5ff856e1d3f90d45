"""The built-in components, a family a file. Each name in a module's `__all__` is a `type`, in snake case."""
