"""Tensor codecs: reading, converting, generating and writing tensor data. Invalid data raises `DiagnosedError`."""
