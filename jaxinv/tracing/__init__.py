"""The only code that reads jaxprs or registers primitives."""
