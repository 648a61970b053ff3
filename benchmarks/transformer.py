"""A model with the shape of a six-layer GPT-2 and random weights: as a spec, and as NumPy's forward pass."""

import numpy as np

from kernelpost_compiler.reference.value import Array

LAYER_COUNT, WIDTH, HEAD_COUNT, VOCABULARY_SIZE = 6, 768, 12, 50_257
HEAD_WIDTH = WIDTH // HEAD_COUNT
LINEAR_SHAPES = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}


def make_inputs(token_count: int) -> dict[str, Array]:
    shapes: dict[str, tuple[int, ...]] = {"words": (VOCABULARY_SIZE, WIDTH), "positions": (token_count, WIDTH)}
    for layer in range(LAYER_COUNT):
        for name, shape in LINEAR_SHAPES.items():
            shapes |= {f"{name}{layer}": shape, f"{name}{layer}_bias": shape[1:]}
    for norm in range(2 * LAYER_COUNT + 1):
        shapes |= {f"gain{norm}": (WIDTH,), f"shift{norm}": (WIDTH,)}
    generator = np.random.default_rng(0)
    inputs = {
        name: generator.standard_normal(shape, np.float32) * np.float32(0.05) + name.startswith("gain")
        for name, shape in shapes.items()
    }
    return inputs | {"ids": generator.integers(0, VOCABULARY_SIZE, token_count)}


def make_spec(inputs: dict[str, Array]) -> str:
    """The spec whose output is the last token's logits."""
    lines = [f"{name}: {array.dtype}{list(array.shape)}" for name, array in inputs.items()]
    lines.append("x0 = words[ids] + positions")
    token_count = len(inputs["ids"])
    for n in range(LAYER_COUNT):
        lines += f"""
p{n} = layer_norm(x{n}, gain{2 * n}, shift{2 * n}) @ qkv{n} + qkv{n}_bias
h{n} = transpose(reshape(p{n}, ({token_count}, 3, {HEAD_COUNT}, {HEAD_WIDTH})), (1, 2, 0, 3))
s{n} = h{n}[0] @ transpose(h{n}[1], (0, 2, 1)) * {HEAD_WIDTH**-0.5}
m{n}[h, i, j] = where(j <= i, s{n}[h, i, j], -inf)
a{n} = reshape(transpose(softmax(m{n}) @ h{n}[2], (1, 0, 2)), ({token_count}, {WIDTH}))
y{n} = x{n} + a{n} @ out{n} + out{n}_bias
u{n} = gelu_tanh(layer_norm(y{n}, gain{2 * n + 1}, shift{2 * n + 1}) @ up{n} + up{n}_bias)
x{n + 1} = y{n} + u{n} @ down{n} + down{n}_bias""".splitlines()
    last = 2 * LAYER_COUNT
    return "\n".join([*lines, f"logits = words @ layer_norm(x{LAYER_COUNT}[-1], gain{last}, shift{last})"])


def compute_logits(inputs: dict[str, Array]) -> Array:
    """The same forward pass in NumPy, in the type of the weights."""

    def normalize(x: Array, norm: int) -> Array:
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        result: Array = scaled * inputs[f"gain{norm}"] + inputs[f"shift{norm}"]
        return result

    def project(x: Array, name: str) -> Array:
        result: Array = x @ inputs[name] + inputs[f"{name}_bias"]
        return result

    x = inputs["words"][inputs["ids"]] + inputs["positions"]
    for n in range(LAYER_COUNT):
        q, k, v = project(normalize(x, 2 * n), f"qkv{n}").reshape(len(x), 3, HEAD_COUNT, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(len(x), dtype=bool), q @ k.mT * HEAD_WIDTH**-0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        x = x + project((weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape), f"out{n}")
        u = project(normalize(x, 2 * n + 1), f"up{n}")
        x = x + project(0.5 * u * (1 + np.tanh(0.7978845608028654 * (u + 0.044715 * u * u * u))), f"down{n}")
    logits: Array = inputs["words"] @ normalize(x[-1], 2 * LAYER_COUNT)
    return logits
