"""Arrays and pytrees, status and errors, sharding, batching, and the conversion of users' containers."""
