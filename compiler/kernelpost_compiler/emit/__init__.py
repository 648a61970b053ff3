"""The builders with which templates write kernel IR.

Each extends the one before: `ir.builder.Builder`, `IndexBuilder`, `VectorMemoryBuilder`, `KernelBuilder`,
`ExpressionEmitter` and `Emitter`. Templates use the last.
"""
