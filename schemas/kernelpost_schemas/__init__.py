"""The data that the client, the service and the workers exchange: dtypes, diagnostics, models and tensor codecs.

This package imports no other Kernelpost package and no server library. An alias that annotates a model's field is a
plain assignment, because pydantic publishes a `type` alias as a separate component of `/openapi.json`.
"""
