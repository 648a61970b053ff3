"""Passes from tensor IR to tensor IR. Each returns a program that `verify_program` accepts, with the same outputs."""
