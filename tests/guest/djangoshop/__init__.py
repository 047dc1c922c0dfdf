"""A Django application. Its tests write its settings."""
