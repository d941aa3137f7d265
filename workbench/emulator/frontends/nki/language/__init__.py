"""`nki.language`: its files' `public` functions, and what their `__all__` adds."""
