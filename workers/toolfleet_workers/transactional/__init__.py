"""Tools that run in a transaction of the application's own database, which also commits a receipt."""
