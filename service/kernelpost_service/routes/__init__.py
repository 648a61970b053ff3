"""The routes of the HTTP API.

A route function's name is its OpenAPI `operationId`, and its docstring is the operation's description.
"""
