# Cross-entropy
# The mean negative log-likelihood of the labels, from logits, and how often the largest logit is right.
spec: |
  logits: T[batch, classes]
  labels: int32[batch]
  log_p = log_softmax(logits, axis=-1)
  loss: float32 = -mean(log_p[i, labels[i]] for i in range(batch))
  correct = sum(argmax(logits, axis=1) == labels)
matrix:
  dtype: [float16, bfloat16, float32]
sizes: {batch: 64, classes: 100}
inputs:
  logits: {random: normal, seed: 0}
  labels: {random: uniform, low: 0, high: 100, seed: 1}
