"""How a worker is fed, and all that is process-wide: the Celery consumer, embedded mode and signals."""
