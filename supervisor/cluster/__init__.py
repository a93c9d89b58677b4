"""Several daemons as one, over Valkey. Import this only for a config that has `[cluster]`."""
