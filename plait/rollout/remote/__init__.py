"""Rollout servers: the client, the server, and how weights get from one to the other."""
